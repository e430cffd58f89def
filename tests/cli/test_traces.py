import gzip
import json

import pytest

from transom.errors import SetupError
from transom_cli.bench.settings import LoadSettings
from transom_cli.bench.traces import read_trace
from transom_cli.bench.workload import Workload

REQUESTS = [
    {"timestamp": 5000, "input_length": 1100, "output_length": 9, "hash_ids": [0, 1, 2]},
    {"timestamp": 7500, "input_length": 1300, "output_length": 0, "hash_ids": [0, 1, 7]},
]
LINES = "".join(json.dumps(request) + "\n" for request in REQUESTS)
CONVERSATION = {
    "block_size": 64,
    "requests": [
        {"t": 0, "in": 150, "out": 20, "hash_ids": [1, 2]},
        {"type": "subagent", "requests": [{"in": 70, "out": 4, "think_time": 3, "hash_ids": [9]}]},
        {"t": 9, "in": 330, "out": 30, "think_time": 500, "hash_ids": [1, 2, 3, 4, 5]},
    ],
}


def written(folder, content, name="trace.json"):
    (path := folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def prompts(sessions, seed=0, **settings):
    workload = Workload(sessions, LoadSettings(**settings), seed)
    return [workload.tokens(call).tolist() for lane in workload.lanes() for call in lane]


def shared(a, b):
    """Tokens agree by chance now and then, so this counts whole runs of 8."""
    return next((n for n in range(0, len(a), 8) if a[n : n + 8] != b[n : n + 8]), len(a))


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        gzip.compress(LINES.encode()),
        "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
        LINES.encode("utf-16"),
        json.dumps(REQUESTS[::-1], indent=2),
    ],
    ids=["plain", "gzip", "windows", "utf-16", "array"],
)
def test_a_list_of_requests_keeps_its_times_lengths_and_shared_blocks(tmp_path, content):
    sessions = read_trace([written(tmp_path, content)])
    assert [(s.start, s.turns[0].length, s.turns[0].output) for s in sessions] == [
        (0, 1100, 9),
        (2.5, 1300, 1),
    ]
    assert shared(*prompts(sessions)) == 1024


def test_conversations_in_a_folder_share_nothing_and_sub_agents_run_in_place(tmp_path):
    written(tmp_path, json.dumps(CONVERSATION), "a.json")
    written(tmp_path, gzip.compress(json.dumps(CONVERSATION).encode()), "b.json.gz")
    written(tmp_path, "not a trace", "LICENSE")
    sessions = read_trace([tmp_path])
    first, agent, second, other, *_ = prompts(sessions)
    assert [len(first), len(agent), len(second)] == [150, 70, 330]
    assert [shared(first, prompt) for prompt in (second, agent, other)] == [128, 0, 0]
    lane, _ = Workload(sessions, LoadSettings(speed=2), 0).lanes()
    assert [call.pause for call in lane] == [0, 1.5, 30]


def test_scaling_keeps_the_shared_share_and_another_seed_shares_nothing(tmp_path):
    sessions = read_trace([written(tmp_path, LINES)])
    first, second = prompts(sessions, scale=4)
    assert (len(first), len(second), shared(first, second)) == (275, 325, 256)
    assert shared(first, prompts(sessions, seed=1, scale=4)[0]) == 0
    with pytest.raises(SetupError, match=r"needs 1301 tokens .* try --scale 3"):
        Workload(sessions, LoadSettings(), 0).check_fits(512)


def test_a_steady_run_repeats_conversations_with_new_text(tmp_path):
    sessions = read_trace([written(tmp_path, json.dumps(CONVERSATION))])
    workload = Workload(sessions, LoadSettings(concurrency=2, duration=100), 0)
    calls = [next(lane) for lane in workload.lanes() for _ in range(10)]
    openings = [workload.tokens(call)[:64].tobytes() for call in calls if call.opens]
    assert len(set(openings)) == len(openings) >= 8
    assert (workload.measured_from, workload.admit(124), workload.admit(125)) == (25, True, False)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LINES + '{"timestamp": 1, "input_len', "line 3, column 18: not valid JSON"),
        (LINES.replace("2]}", "2]"), "begins on line 1"),
        (LINES.replace('"input_length": 1300, ', ""), "line 2, column 1: 'input_length' is missing"),
        (LINES.replace("1300", "-4"), "line 2.*must be a number from 1"),
        (LINES.replace("7500", "NaN"), "line 2.*'timestamp' must be"),
        (LINES.replace("1300", "130"), "line 2.*3 'hash_ids' do not fit 130 tokens in blocks of 512"),
        (LINES.replace("[0, 1, 7]", "[[0]]"), "line 2.*'hash_ids' must be a list"),
        (LINES + "7", "line 3.*expected a conversation"),
        (json.dumps(CONVERSATION, indent=1).replace("70", '"many"'), "line 16.*'in' must be .* not 'many'"),
        ("[" * 100_000, "line 1: the record nests too deeply"),
        (gzip.compress(LINES.encode())[:-20], "cannot read .*trace.json"),
        ("\n", "no requests"),
    ],
    ids=lambda value: repr(value)[-25:],
)
def test_a_malformed_trace_names_the_line(tmp_path, content, cause):
    with pytest.raises(SetupError, match=cause):
        read_trace([written(tmp_path, content)])
