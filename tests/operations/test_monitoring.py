"""Prometheus metrics, request IDs and log redaction."""

import json
import logging
import os
import signal
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen, check_output

import pytest

from gatelatch_shared.api_key_format import generate_api_key
from gatelatch_shared.identifiers import generate_secret
from gatelatch_shared.serving import logging_config
from gatelatch_shared.settings.operations import Operations
from support.concurrency import wait_until
from support.instance import HTTP, METRICS_TOKEN, Instance
from support.mcp_http import McpClient


def get_metric_value(instance, name, origin=None, **labels):
    return sum(
        sample.value for sample in instance.get_metric_samples(name, origin) if sample.labels == labels
    )


def find_log_records(instance, **expected_fields):
    records = [json.loads(line) for line in instance.log.read_text().splitlines() if line.startswith("{")]
    return [record for record in records if expected_fields.items() <= record.items()]


def test_metrics_are_disabled_by_default_and_require_their_token(monitored_instance, tmp_path):
    with Instance(tmp_path, operations={"metrics_token": None}) as default_instance:
        for instance, headers in (
            (default_instance, {"Authorization": f"Bearer {METRICS_TOKEN}"}),
            (monitored_instance, {}),
            (monitored_instance, {"Authorization": "Bearer x"}),
        ):
            for origin in (instance.auth_url, instance.origin):
                assert HTTP.get(f"{origin}/metrics", headers=headers).status_code == 404


def test_metrics_are_summed_over_workers_and_survive_a_reload(monitored_instance):
    instance = monitored_instance

    def count_406_responses():
        return get_metric_value(instance, "gatelatch_requests_total", route="inventory", status="406")

    def count_401_responses():
        labels = {"route": "backchannel.catalogue", "status": "401"}
        return get_metric_value(instance, "gatelatch_requests_total", instance.auth_url, **labels)

    def have_both_servers_reloaded():
        assert McpClient(instance.mcp_url, key).get_status() == 200
        records = find_log_records(instance, message="Reloaded the settings, and replaced the workers.")
        return len(records) == 2

    key, initial_401_count = instance.create_key(instance.create_user())["key"], count_401_responses()
    McpClient(instance.mcp_url, key).call_tool("find_inventory", query="saw")
    html_client = McpClient(instance.mcp_url, key, headers={"Accept": "text/html"})
    assert {html_client.get_status() for _ in range(20)} == {406}
    for _ in range(7):
        HTTP.put(f"{instance.auth_url}/backchannel/catalogue")

    instance.processes["both"].send_signal(signal.SIGHUP)
    wait_until(have_both_servers_reloaded, 90)

    assert {html_client.get_status() for _ in range(5)} == {406}
    wait_until(lambda: count_406_responses() == 25)
    assert {count_406_responses() for _ in range(6)} == {25}
    wait_until(lambda: count_401_responses() == initial_401_count + 7)
    assert get_metric_value(instance, "gatelatch_request_seconds_count", route="inventory") >= 25
    assert get_metric_value(instance, "gatelatch_calls_total", resource="inventory", outcome="ok") >= 1


def test_request_id_appears_in_the_response_and_both_servers_logs(monitored_instance):
    key = monitored_instance.create_key(monitored_instance.create_user())["key"]
    request_id = McpClient(monitored_instance.mcp_url, key).post("tools/list").headers["X-Request-Id"]
    wait_until(lambda: len(find_log_records(monitored_instance, request_id=request_id)) >= 2)
    records = find_log_records(monitored_instance, request_id=request_id)
    assert {(record["server"], record["route"], record["status"]) for record in records} == {
        ("resource", "inventory", 200),
        ("auth", "backchannel.introspect", 200),
    }


@pytest.mark.parametrize(("request_id", "is_kept"), [("from-the-proxy", True), ('" level=error', False)])
def test_incoming_request_id_is_kept_only_if_well_formed(monitored_instance, request_id, is_kept):
    for url in (f"{monitored_instance.auth_url}/oauth/jwks", monitored_instance.mcp_url):
        response = HTTP.get(url, headers={"X-Request-Id": request_id})
        assert (response.headers["X-Request-Id"] == request_id) == is_kept


def test_paths_and_query_strings_are_not_logged(monitored_instance):
    for origin in (monitored_instance.auth_url, monitored_instance.origin):
        request_id = HTTP.get(f"{origin}/setup/canary?code=canary").headers["X-Request-Id"]
        wait_until(partial(find_log_records, monitored_instance, request_id=request_id))
    assert "canary" not in monitored_instance.log.read_text()


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_logged_exception_omits_secrets_and_tool_arguments(log_format, capsys, monkeypatch):
    monkeypatch.setattr(logging, "root", root_logger := logging.RootLogger(logging.INFO))
    logging_config.configure_logging("resource", Operations(log_format=log_format))
    secrets = [generate_api_key("live"), generate_secret(), "eyJhbGc.eyJzdWI.c2ln", "hunter2"]
    argument = "my diagnosis"
    with logging_config.current_request.set(logging_config.RequestInfo("the-request")):
        try:
            int(argument)
        except ValueError:
            root_logger.exception("%s %s %s postgresql://me:%s@db/x", *secrets)
    output = capsys.readouterr().err
    assert [text for text in ("ValueError", "the-request", "@db/x") if text not in output] == []
    assert [text for text in (*secrets, argument) if text in output] == []


def test_metrics_directory_of_a_killed_server_is_removed_by_the_next_start():
    program = (
        "import os; from gatelatch_shared.serving.metrics import metrics; metrics.enable_collection();"
        "print(os.environ['PROMETHEUS_MULTIPROC_DIR'], flush=True); input()"
    )

    def start_process(stack):
        process = stack.enter_context(
            Popen([sys.executable, "-c", program], stdin=PIPE, stdout=PIPE, text=True)
        )
        stack.callback(process.communicate, "\n")
        directory = Path(process.stdout.readline().strip())
        os.utime(directory, (0, 0))
        return process, directory

    with ExitStack() as stack:
        (_, running_directory), (killed_process, killed_directory) = (
            start_process(stack),
            start_process(stack),
        )
        killed_process.kill()
        killed_process.wait()
        assert killed_directory.exists()
        start_process(stack)
        assert running_directory.exists() and not killed_directory.exists()
    assert not running_directory.exists()


def test_metrics_of_python_tools_are_not_published():
    program = (
        "from gatelatch_shared.serving.metrics import metrics; metrics.enable_collection();"
        "import prometheus_client; prometheus_client.Counter('tool_secret', 'Private.').inc();"
        "metrics.count_call('notes', 'ok'); print(metrics.render_exposition())"
    )
    exposition = check_output([sys.executable, "-c", program], text=True)
    assert "gatelatch_calls_total" in exposition and "tool_secret" not in exposition
