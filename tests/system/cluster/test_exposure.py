"""What the rendered chart lets in from outside the cluster."""

import pytest

from tests.system.cluster.chart import containers, of_kind, render, templates
from tests.system.cluster.tools import Failed
from transom_router.http.page import _FILES as PAGE

EXPOSURES = ["ingress.enabled=true", "service.type=NodePort", "service.type=LoadBalancer"]
API = [
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages/count_tokens"),
    *("/v1/models/a/b", "/anthropic/v1/messages", "/tokenize", "/detokenize", "/openapi.json"),
]
FROM_SECRET = "env.TRANSOM_API_KEY.secretKeyRef"


def refusal(*settings):
    with pytest.raises(Failed) as failure:
        render(*(f"--set={setting}" for setting in settings))
    return str(failure.value).partition("\n")[2]


@pytest.mark.parametrize("exposure", EXPOSURES)
@pytest.mark.parametrize(
    "no_keys",
    ["auth.open=false", "auth.adminKey=a", "router.env.TRANSOM_API_KEY=null", "decode.env.TRANSOM_API_KEY=a"],
)
def test_an_exposure_without_keys_is_refused(exposure, no_keys):
    assert "auth.open" in refusal(exposure, no_keys)


@pytest.mark.parametrize("exposure", EXPOSURES)
@pytest.mark.parametrize(
    "keys",
    [
        "auth.apiKeys={a}",
        "auth.apiKeysSecret=a",
        "router.env.TRANSOM_API_KEY=a",
        f"pods.{FROM_SECRET}.name=a,pods.{FROM_SECRET}.key=b",
    ],
)
def test_keys_from_any_source_allow_an_exposure_and_reach_only_the_router_and_its_test(exposure, keys):
    pods = [
        manifest["spec"]["template"] if manifest["kind"] == "Deployment" else manifest
        for manifest in of_kind(render(f"--set={exposure},{keys}"), "Deployment", "Pod")
    ]
    holders = [
        container["name"]
        for pod in pods
        for container in pod["spec"]["containers"]
        for variable in container["env"]
        if variable["name"] == "TRANSOM_API_KEY"
    ]
    assert sorted(holders) == ["generate", "router"]


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("auth.apiKeys={ }", "apiKeys"),
        ("auth.apiKeys={a,}", "apiKeys"),
        ("auth.apiKeysSecret= ", "apiKeysSecret"),
        ("auth.adminKey= ", "adminKey"),
        ("hub.token= ", "token"),
        ("router.env.TRANSOM_API_KEY=", "TRANSOM_API_KEY"),
        ("pods.env.TRANSOM_ADMIN_KEY= ", "TRANSOM_ADMIN_KEY"),
        ("workers.env.TRANSOM_INTERNAL_SECRET= ", "TRANSOM_INTERNAL_SECRET"),
        (f"router.{FROM_SECRET}.name=a,router.{FROM_SECRET}.optional=true", "optional"),
        ("router.args.admin-key=a", "admin-key"),
        ("router.args.metrics-port=9", "metrics-port"),
        ("auth.apiKeys={a},router.env.TRANSOM_API_KEY=b", "only one of"),
        ("auth.apiKeys={a},auth.apiKeysSecret=b", "only one of"),
        ("auth.adminKey=a,auth.adminKeySecret=b", "only one of"),
        ("auth.apiKeys={a},auth.adminKey=a", "must differ"),
    ],
)
def test_a_blank_or_doubtful_key_is_refused(setting, cause):
    assert cause in refusal(setting)


@pytest.mark.parametrize(
    ("auth", "status"), [("open=true", []), ("apiKeys={a}", []), ("open=true,auth.adminKey=b", ["/status"])]
)
def test_the_ingress_routes_only_the_api_and_the_page(auth, status):
    [ingress] = of_kind(render(f"--set=ingress.enabled=true,auth.{auth}"), "Ingress")

    def is_routed(path):
        return any(
            path == rule["path"]
            or (rule["pathType"] != "Exact" and path.startswith(f"{rule['path'].rstrip('/')}/"))
            for rule in ingress["spec"]["rules"][0]["http"]["paths"]
        )

    private = ["/status", "/metrics", "/health", "/ready", "/accepting"]
    assert list(filter(is_routed, [*API, *PAGE, *private])) == [*API, *PAGE, *status]


def test_a_routers_metrics_are_scraped_on_a_port_that_no_service_has():
    options = "--set=service.type=LoadBalancer,auth.open=true,monitoring.podMonitor.enabled=true"
    manifests, router = render(options), containers(options)["router"]
    [monitor] = of_kind(manifests, "PodMonitor")
    ports = {port["name"]: port["containerPort"] for port in router["ports"]}
    scraped = ports[monitor["spec"]["podMetricsEndpoints"][0]["port"]]
    assert f"--metrics-port={scraped}" in router["args"]
    assert templates()["router"]["metadata"]["annotations"]["prometheus.io/port"] == str(scraped)
    [service] = [s for s in of_kind(manifests, "Service") if s["spec"].get("type") == "LoadBalancer"]
    assert [port["targetPort"] for port in service["spec"]["ports"]] == [ports["api"]] != [scraped]
    [policy] = [p for p in of_kind(manifests, "NetworkPolicy") if p["metadata"]["name"].endswith("-router")]
    [rule] = [rule for rule in policy["spec"]["ingress"] if rule["ports"] == [{"port": scraped}]]
    assert [list(peer) for peer in rule["from"]] == [["namespaceSelector"]]
