import time
import urllib.request

import pytest
import ray
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

from rollout import RolloutPool

from .models import fixed


def test_stats_reach_ray_s_metrics(local_ray, folder):
    pytest.importorskip("opentelemetry", reason="Ray exports metrics only with ray[default]")
    (node,) = ray.nodes()
    url = f"http://127.0.0.1:{node['MetricsExportPort']}/metrics"
    request = urllib.request.Request(url, headers=get_auth_headers_if_auth_enabled({}))
    with RolloutPool(folder, devices="cpu") as pool:
        pool.generate([[5]], fixed(7))
        wanted = f'pid="{pool.workers()[0].pid}"'
        for _ in range(60):
            page = urllib.request.urlopen(request, timeout=10).read()
            lines = [
                line for line in page.decode().splitlines() if "rollout_generated_tokens{" in line and wanted in line
            ]
            if lines and float(lines[0].split()[-1]) == 7:
                return
            time.sleep(1)
    pytest.fail("the gauge never appeared")
