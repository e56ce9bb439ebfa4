"""Logs on an S3-compatible server that the test starts on this machine."""

import http.client
import io
import json
import os
import subprocess
import sys

import pytest
from log.forms import POLICY, WORKED
from moto.server import ThreadedMotoServer

SCRIPT = """if True:
    import json, sys
    import mclog
    for log, target in json.loads(sys.argv[1]):
        try:
            print(mclog.estimate(log, target=target).target.value)
        except mclog.MclogError as error:
            print(error)
"""


@pytest.fixture
def endpoint():
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    yield "{}:{}".format(*server.get_host_and_port())
    server.stop()


def put(endpoint, path, content=b""):
    connection = http.client.HTTPConnection(endpoint)
    headers = {"Content-Type": "application/octet-stream", "x-amz-acl": "public-read"}
    connection.request("PUT", path, content, headers)
    assert connection.getresponse().status == 200
    connection.close()


def test_files_folders_and_globs(endpoint, tmp_path):
    put(endpoint, "/bucket")
    for day, rows in enumerate([WORKED[:2], WORKED[2:]]):
        rows.write_parquet(content := io.BytesIO())
        put(endpoint, f"/bucket/logs/day={day}/part.parquet", content.getvalue())
    put(endpoint, "/bucket/logs/_SUCCESS")
    put(endpoint, "/bucket/log.csv", WORKED.write_csv().encode())
    put(endpoint, "/bucket/policy.csv", POLICY.write_csv().encode())

    def url(path):
        return f"s3://id:secret@bucket/{path}?endpoint_override={endpoint}&scheme=http&region=us-east-1"

    runs = [(url(path), None) for path in ("logs", "logs/*/*.parquet", "log.csv")]
    runs += [(url("logs/"), url("policy.csv")), (url("absent.parquet"), None)]
    # The client reads its settings once, when it starts, so it gets a process of its own. With these, and
    # the keys, endpoint and region in each URL, it has no cause to contact anything but the server above.
    environment = {
        k: v for k, v in os.environ.items() if not k.startswith("AWS_") and "proxy" not in k.lower()
    }
    environment |= {"AWS_EC2_METADATA_DISABLED": "true", "HOME": str(tmp_path)}
    command = [sys.executable, "-c", SCRIPT, json.dumps(runs)]
    *values, absent = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert list(map(float, values)) == pytest.approx([3.677419] * 4)
    assert absent == "s3://bucket/absent.parquet: there is no such file or folder."
