"""Copied into a generated project that has the recipes for front ends, and their clients."""

import subprocess

import pytest
from acme_agent.demo import model
from acme_agent.demo.server import Call
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from .kit.agent.chat import one_token_then, search
from .kit.agent.strict import strictly


@pytest.fixture
def backend():
    return "asyncio"


@pytest.fixture
def service(serve, upstream):
    def script(call):
        offered = {tool["function"]["name"] for tool in call.json["tools"]}
        if "response_format" in call.json:
            model.say(call, '{"city": "Paris"}')
        elif "City" in offered:
            model.ask_for(call, [("City", {"city": "Paris"})])
        elif call.json["messages"][-1]["content"] == "Fail":
            one_token_then(Call.cut)(call)
        elif results := model.tool_results(call):
            model.say(call, f"I have {len(results)} results")
        else:
            model.ask_for(call, [search("docs"), *((name, {}) for name in offered - {"search"})])

    upstream.scripts[model.PATH] = strictly(script)
    return serve()


def test_the_javascript_clients(service):
    subprocess.run(["node", "clients.mjs", service.url], check=True)


@pytest.mark.parametrize("method", ["json_schema", "json_mode", "function_calling"])
def test_langchains_structured_output(service, method):
    class City(BaseModel):
        city: str

    chat = ChatOpenAI(model="m", api_key="none", base_url=f"{service.url}/v1")
    assert chat.with_structured_output(City, method=method).invoke("Hi") == City(city="Paris")
