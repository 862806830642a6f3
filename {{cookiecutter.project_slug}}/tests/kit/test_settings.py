import os
import re
import threading
from pathlib import Path

import pytest
from pydantic import AliasChoices, BaseModel, Field, model_validator
from pydantic_settings import SettingsConfigDict

from my_service.kit.runtime.environment import SettingsError, load_settings, read_environment
from my_service.kit.runtime.settings import KitSettings

from .fixture.resources import Settings

CLEAN = 'APP_SOURCES={"a": "http://127.0.0.1:1/é"}\nAPP_API_KEYS=k1,k2\nAPP_CALL_TIMEOUT=2.5\n'
CLEAN += "APP_MODEL_URL=http://127.0.0.1:1/v1\nAPP_MODEL_NAME=m\n"  # [agent]


@pytest.fixture
def load(monkeypatch, tmp_path):
    def load(content, kind=Settings, **environment):
        monkeypatch.setattr(os, "environ", environment)
        (tmp_path / ".env").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_settings(kind, read_environment(tmp_path / ".env"))

    return load


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace("=", " = ").replace("\n", "  \n\n").replace("k1,", "k1, "),
        re.sub("=(.*)", r"='\1'", CLEAN),
        re.sub("=(.*)", r'="\1"', CLEAN.replace('"', r"\"")),
        CLEAN.replace("APP_", "export APP_").replace("2.5", "2.5 # seconds"),
        CLEAN.replace("APP_CALL_TIMEOUT", "app_call_timeout"),
        CLEAN + "APP_PORT=\nAPP_AUTH=\nOTHER_TOOL=1",
    ],
    ids=["crlf", "bom", "spaces", "single", "double", "shell", "lower", "empty"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, saved):
    settings = load(saved)
    assert (settings.sources, settings.call_timeout) == ({"a": "http://127.0.0.1:1/é"}, 2.5)
    assert settings == load(CLEAN)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("APP_CALL_TIMEOUT=0", "APP_CALL_TIMEOUT: "),
        ("APP_CALL_TIMEOUT=nan", "APP_CALL_TIMEOUT: "),
        ("APP_CALL_TIMEOUT=2,5", "APP_CALL_TIMEOUT: "),
        ("APP_CALL_TIMEOT=3", "did you mean APP_CALL_TIMEOUT"),
        ("APP_API_KEY=secret", "did you mean APP_API_KEYS"),
        ("APP_API_KEYS=,", "APP_API_KEYS: "),
        ("APP_API_KEYS=secret other", "APP_API_KEYS: "),
        ('APP_API_KEYS="secret', "expected NAME=value"),
        ("APP_API_KEYS: secret", "expected NAME=value"),
        ("APP_SOURCES={'a': 'secret'}", "APP_SOURCES: not valid JSON"),
        ('APP_SOURCES={"a": "user:secret@host"}', "APP_SOURCES: a: must be a URL"),
        ('APP_SOURCES={"a": "http://a", "a": "http://b"}', "given twice"),
        ("APP_API_KEYS=secret${MINE}", r"line \d: APP_API_KEYS: it refers to MINE"),
        ("EMPTY=\nAPP_API_KEYS=${EMPTY}", "refers to EMPTY"),
        ("APP_API_KEYS=${MINE:-}", "comes out empty"),
        ("APP_API_KEYS=", "comes out empty"),
        ("APP_API_KEYS=${MINE:?secret}", "a reference must be"),
        ("HTTPS_PROXY=${MINE}", "HTTPS_PROXY: it refers to MINE"),
        ("APP_AUTH=none", "contradicts"),
    ],
)
def test_a_mistake_is_named_without_its_value(load, line, words):
    with pytest.raises(SettingsError, match=words) as caught:
        load(CLEAN + line)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "keys",
    ["${MINE}", "${env:MINE}", "'${MINE}'", "${UNSET:-k1}", "${UNSET:-${MINE}}", "k${EARLIER}"],
)
def test_a_reference_is_expanded(load, keys):
    settings = load(f"EARLIER=1\n{CLEAN}APP_API_KEYS={keys}\nAPP_LOG_LEVEL=DEBUG", MINE="k1")
    assert [key.get_secret_value() for key in settings.api_keys] == ["k1"]
    assert settings.log_level == "debug"


def test_other_dollars_are_text_and_a_value_is_expanded_only_once(load):
    load(CLEAN + "A=pa$$w$rd\nB=$${A}\nC=${B}\nD=${UNSET}", D="the environment wins")
    assert [os.environ[name] for name in "ABC"] == ["pa$$w$rd", "${A}", "${A}"]


@pytest.mark.parametrize(
    "key",
    [
        "${MINE}",
        "a,${MINE}",
        "$MINE",
        "$env:MINE",
        "$MINE-1",
        "$(MINE)",
        "%MINE%",
        "{{key}}",
        "<key>",
        "op://a/b",
    ],
)
def test_a_reference_that_nothing_expanded_is_never_a_key(load, key):
    with pytest.raises(SettingsError, match=r"APP_API_KEYS: .*a reference"):
        load(CLEAN, APP_API_KEYS=key, MINE="set")


def test_an_empty_variable_cannot_switch_off_the_files_keys(load):
    with pytest.raises(SettingsError, match="an empty APP_API_KEYS"):
        load(CLEAN, APP_API_KEYS="")


def test_a_file_that_exists_is_never_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    (tmp_path / "folder").mkdir()
    (tmp_path / "link").symlink_to("missing")
    for name in ("folder", "link"):
        with pytest.raises(SettingsError, match=name):
            read_environment(tmp_path / name)
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=["APP_API_KEYS=k"], daemon=True).start()
    assert read_environment(pipe) == {"APP_API_KEYS": "k"}


def test_other_names_reach_the_environment_but_secrets_do_not(load):
    load(CLEAN + "HTTPS_PROXY=a\nNO_PROXY=b", NO_PROXY="given")
    assert os.environ == {"HTTPS_PROXY": "a", "NO_PROXY": "given"}


def test_utf_16_is_named(load):
    with pytest.raises(SettingsError, match="save it as UTF-8"):
        load(CLEAN.encode("utf-16"))


def test_the_environment_wins_and_a_foreign_name_is_only_a_warning(load, caplog):
    foreign = dict.fromkeys(["APP_ENV", "APP_PATH", "APP_CONFIG", "APP_AUTHOR", "APP_HOME"], "x")
    assert load(CLEAN, APP_CALL_TIMEOUT="7", **foreign).call_timeout == 7
    assert "APP_ENV is not a setting" in caplog.text


def test_the_example_file_lists_every_setting_with_its_default(load):
    example = (Path(__file__).parents[2] / ".env.example").read_text(encoding="utf-8")
    names = set(re.findall(r"\bAPP_(\w+)=", example))
    assert names >= {name.upper() for name in KitSettings.model_fields}
    defaults = re.sub("(?m)^# APP_", "APP_", example.partition("# Defaults")[2].partition("\n")[2])
    assert load(f"{defaults}\n{CLEAN}") == load(CLEAN)


class Pool(BaseModel):
    size: int = 1


class Richer(Settings):
    model_config = SettingsConfigDict(env_nested_delimiter="__")

    regions: list[str] = Field(default_factory=list)
    limits: dict[str, int] = Field(default_factory=dict)
    pool: Pool = Pool()
    dsn: str = Field("", validation_alias=AliasChoices("STORE_DSN", "APP_DSN_OF_STORE"))
    low: int = 0

    @model_validator(mode="after")
    def in_order(self):
        {0: "", 2: ""}[self.low]
        if self.low > self.pool.size:
            raise ValueError("APP_LOW must not be above the pool's size")
        return self


def test_any_field_of_pydantic_settings_works_from_the_file_and_the_environment(load, caplog):
    values = {"APP_REGIONS": '["eu"]', "APP_LIMITS": '{"a": 1}', "APP_POOL__SIZE": "5"}
    values["STORE_DSN"] = "x"
    in_the_file = "".join(f"{name}={value}\n" for name, value in values.items())
    for got in (load(CLEAN + in_the_file, Richer), load(CLEAN, Richer, **values)):
        assert (got.regions, got.limits, got.pool.size, got.dsn) == (["eu"], {"a": 1}, 5, "x")
    assert load(CLEAN + "APP_DSN_OF_STORE=y", Richer).dsn == "y"
    assert not caplog.text


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("APP_REGIONS=eu,secret", "^APP_REGIONS: not valid JSON"),
        ("APP_POOL__SIZE=secret", "^APP_POOL: size: "),
        ("APP_LOW=2", "^APP_LOW must not be above the pool's size$"),
        ("APP_LOW=1", r"^test_settings.py, line \d+: a validator raised KeyError$"),
    ],
)
def test_a_mistake_in_such_a_field_is_one_line_too(load, line, words):
    with pytest.raises(SettingsError, match=words) as caught:
        load(CLEAN + line, Richer)
    assert "secret" not in str(caught.value)
