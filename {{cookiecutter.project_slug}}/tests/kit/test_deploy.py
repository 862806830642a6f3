"""The deployment files must leave the shutdown sequence the time that it needs."""

from pathlib import Path

import yaml

from my_service.kit.runtime.environment import as_variables, load_settings
from my_service.kit.runtime.settings import KitSettings
from my_service.kit.telemetry.routes import PATHS

ROOT = Path(__file__).parents[2]


def settings_from(environment):
    from_the_secret = {"api_keys": "key"}
    from_the_secret |= {"model_url": "http://a", "model_name": "m"}  # [agent]
    return load_settings(KitSettings, as_variables(from_the_secret) | environment)


def longest_shutdown(settings):
    return settings.drain_delay + settings.drain_timeout + settings.cleanup_timeout + 1


def test_kubernetes_probes_and_grace_period_match_the_settings():
    deployment, _ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_bytes())
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    settings = settings_from({each["name"]: each["value"] for each in container["env"]})
    ready, live = container["readinessProbe"], container["livenessProbe"]

    assert longest_shutdown(settings) < pod["terminationGracePeriodSeconds"]
    assert ready["periodSeconds"] * ready["failureThreshold"] < settings.drain_delay
    assert live["periodSeconds"] * (live["failureThreshold"] - 1) >= longest_shutdown(settings)
    assert {ready["httpGet"]["path"], live["httpGet"]["path"]} <= PATHS
    assert container["ports"][0]["containerPort"] == settings.port


def test_the_compose_grace_period_matches_the_settings():
    service = yaml.safe_load((ROOT / "compose.yaml").read_bytes())["services"]["service"]
    grace = float(service["stop_grace_period"].removesuffix("s"))
    assert longest_shutdown(settings_from(service["environment"])) < grace
