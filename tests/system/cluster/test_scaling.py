"""The number of decoders that KEDA's queries ask for, worked out by promtool."""

import json

from tests.system.cluster.chart import EVERYTHING, of_kind, render
from tests.system.cluster.tools import run

_SCOPE = 'namespace="serving", app_kubernetes_io_instance="demo"'
_GAP_BOUNDS = (0.01, 0.03, 0.15, 0.24, float("inf"))
# Each decoder's memory, places and running requests; the time between tokens; each trigger's replicas.
CASES = [
    ([(0, 0, 0), (0, 0, 0)], None, (0, 0)),
    ([(0.95, 0.02, 60), (0.9, 0.02, 60)], 0.02, (3, 1)),  # memory, with thousands of places
    ([(0.05, 1, 16), (0.9, 0.5, 8)], 0.02, (3, 1)),  # each by its own limit
    ([(0.2, 0.3, 900), (0.2, 0.3, 900)], 0.2, (1, 4)),  # slow steps, with room to spare
    ([(0.01, 0.01, 1), (0, 0, 0)], 0.2, (1, 1)),  # a slow model
    # Its requests ask for the same number however many decoders share them, so that number settles.
    *(([(0.001, 0.001, 60 // count)] * count, 0.2, (1, 2)) for count in (1, 2, 6, 60)),
]


def triggers(*options):
    scalers = of_kind(render(*EVERYTHING, *options), "ScaledObject")
    by_group = {scaler["metadata"]["name"].removeprefix("demo-transom-"): scaler for scaler in scalers}
    assert all(
        len(scaler["spec"]["triggers"]) == 1 for group, scaler in by_group.items() if group != "decode"
    )
    return [trigger["metadata"] for trigger in by_group["decode"]["spec"]["triggers"]]


def series_of(decoders, gap):
    def series(name, group, pod, labels, values):
        scope = f'{_SCOPE}, transom_group="{group}", pod="{pod}"'
        return {"series": f"transom_{name}{{{scope}, {labels}}}", "values": values}

    for pod, (group, (memory, places, running)) in enumerate(
        [("prefill", (1, 1, 16)), *(("decode", decoder) for decoder in decoders)]
    ):
        yield series("occupancy", group, pod, 'limit="memory"', f"{memory}x20")
        yield series("occupancy", group, pod, 'limit="max_running"', f"{places}x20")
        yield series("running_requests", group, pod, "", f"{running}x20")
    for bound in _GAP_BOUNDS:
        step = 100 * bool(gap and gap <= bound)
        yield series("inter_token_seconds_bucket", "router", "r", f'le="{bound}"', f"0+{step}x20")


def test_decoders_scale_on_memory_places_or_slow_tokens(tmp_path):
    both, tests = triggers(), []
    for decoders, gap, replicas in CASES:
        checks = [
            {
                "expr": f"ceil(({trigger['query']}) / {trigger['threshold']})",
                "eval_time": "5m",
                "exp_samples": [{"labels": "{}", "value": count}],
            }
            for trigger, count in zip(both, replicas, strict=True)
        ]
        tests.append(
            {"interval": "15s", "input_series": [*series_of(decoders, gap)], "promql_expr_test": checks}
        )
    tests.append(
        {"promql_expr_test": [{"expr": both[0]["query"], "exp_samples": []}]}
    )  # unscraped is not idle
    (tmp_path / "tests.json").write_text(json.dumps({"tests": tests}))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "tests.json")


def test_the_time_between_tokens_can_be_set_or_ignored():
    assert [t["threshold"] for t in triggers("--set=decode.autoscaling.tokenSeconds=0.05")] == ["0.7", "0.05"]
    for off in ("0", "null"):  # `helm upgrade --reuse-values` may bring none
        assert [t["threshold"] for t in triggers(f"--set=decode.autoscaling.tokenSeconds={off}")] == ["0.7"]
