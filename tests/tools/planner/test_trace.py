import json

import pytest

from vllm_spyre.errors import ConfigError
from vllm_spyre.tools.planner.prefixes import tokens_of
from vllm_spyre.tools.planner.times import Clock
from vllm_spyre.tools.planner.trace import Entry, read_trace

pytestmark = pytest.mark.quick

AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    "2023-11-16 18:15:46.5000000,1374,44\n"
    "2023-11-16 18:15:51.0000000,396,109\n"
)
BENCHMARK = {"input_lens": [1374, 396], "output_lens": [44, 109], "start_times": [50000, 50004.5]}
TIMED = {
    "vllm bench serve": json.dumps({"total_input_tokens": 1770, **BENCHMARK}).encode(),
    "the same, indented": json.dumps(BENCHMARK, indent=2).encode(),
    "a list": b'[{"time": 0, "input": 1374, "output": 44},\n'
    b'{"time": 4.5, "input": 396, "output": 109}]',
    "azure": AZURE.encode(),
    "windows": AZURE.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": AZURE.replace("\n", "\r").encode(),
    "unicode text": AZURE.replace(",", "\t").encode("utf-16"),
    "title and gaps": ("Caf\xe9 traffic\n\n" + AZURE.replace("44\n", "44\n,,\n")).encode("cp1252"),
    "joined files": AZURE.replace("44\n", "44\n" + AZURE.split()[0] + "\n").encode(),
    "european": b"sep=;\nTime;Prompt tokens;Output tokens\n10,0;1 374;44,0\n14,5;396;109\n",
    "marks in names": b'time,"cost; USD",prompt,output\n0,1,1374,44\n4.5,1,396,109\n',
    "bare marks in names": b"time,cost; USD,a|b,prompt,output\n0,,,1374,44\n4.5,,,396,109\n",
    "commas and tabs": AZURE.replace(",", ",\t").encode(),
    "colours": "time,prompt,output,n\n0,1374,44,😀😀😀😀😀😀\x1b[0m\n4.5,396,109,x\n".encode(),
    "shift jis": "time,prompt,output,メモ\n0,1374,44,表示\n4.5,396,109,ソフト\n".encode("sjis"),
    "numbers that count no tokens": b"time,prompt,output,tokenizer\n0,1374,44,3\n4.5,396,109,3\n",
    "nested times": b'{"arrival": 0, "model": {"timestamp": 9}, "prompt": 1374, "output": 44}\n'
    b'{"arrival": 4.5, "model": {"timestamp": 9}, "prompt": 396, "output": 109}',
    "commas in names": b"time;cost, USD;prompt;output\n0;1;1374;44\n4,5;1;396;109\n",
    "notes": b'note,output_len,input_len,arrival\n"a,\nb",44,"1,374",0\n,109.0,396,4.5\n',
    "out of order": b"time,prompt,output\n2025-01-01T01:00:04.5+01:00,396,109\n"
    b"2025-01-01T00:00:00Z,1374,44\n",
    "json lines": b'{"timestamp": 1700000000000, "input_length": 1374, "output_length": "44"}\n\n'
    b'{"created": 1700000004.5, "usage": {"prompt_tokens": 396, "completion_tokens": 109}}',
}


def read(tmp_path, contents, timed=False, **options):
    (path := tmp_path / "trace").write_bytes(contents)
    return read_trace(path, **({"clock": Clock()} if timed else {}), **options)


@pytest.mark.parametrize("form", TIMED)
def test_a_trace_as_people_save_it(tmp_path, form):
    assert read(tmp_path, TIMED[form], timed=True) == [Entry(1374, 44, 0), Entry(396, 109, 4.5)]


def test_bare_pairs_need_no_header(tmp_path):
    assert read(tmp_path, b"# lengths\n10, 2\n3.0e+01, 4\n") == [Entry(10, 2), Entry(30, 4)]


def test_what_is_not_used_is_not_read(tmp_path):
    assert read(tmp_path, b"time,prompt,output\nnoon,1,2\nbroken", limit=1) == [Entry(1, 2)]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "holds no requests"),
        (b"prompt,output\n", "holds no requests"),
        (b"a,b\n1,2\n", "line 1: 'a,b' is no header"),
        (b"prompt,output,prompt\n1,2,3\n", "line 2: two columns are called prompt"),
        (b"prompt,output\n1,2\n\n3\n", "line 4: the output length is missing"),
        (b"prompt,output\n-1,2\n", "line 2: the prompt length is '-1'"),
        (b"prompt,output\n#DIV/0!,2\n", "line 2: the prompt length is '#DIV/0!'"),
        (b"id,prompt,output\na,1,2\nTotal,1,2\n", "line 3: the row 'Total' is no request"),
        (b"prompt,output\n1.234,2\n", "line 2: the prompt length is '1.234'"),
        (b"prompt,output\n1,234,2\n", "line 2: it has 3 cells"),
        (b'{"prompt": 1, "output": 2}\n{"prompt": 1,\n', "line 2: it is not one whole JSON object"),
        (b'{"prompt": true, "output": 2}', "line 1: the prompt length is True"),
        (b'{"prompt": 1}', "line 1: it has prompt. It needs"),
        (bytes(range(256)), "is not text"),
        pytest.param(b"x" * 140000 + b"\nprompt,output\n1,2", "line 1: field larger", id="long"),
        pytest.param(b"[" * 100000, "not one whole JSON object", id="deep"),
        (b'{"total_input_tokens": 5}', "--save-detailed"),
        (b'{"input_lens": [1, 2], "output_lens": [1]}', "not lists of one length"),
        (b"prompt,output,cached_tokens\n5,2,6", "line 2: it has 6 cached tokens in a prompt of 5"),
        (b'{"prompt": 9, "output": 1, "hash_ids": 7}', "not a list"),
        (
            b"prompt,output,hash_ids\n9,1,1 2 3 4 5",
            "line 2: it has 5 hash_ids.*--hash-block-tokens",
        ),
        (b'{"format":"vllm-spyre-trace","prompt":1,"output":2},', "not one whole JSON object"),
        (b'{"format": "vllm-spyre-trace", "version": 3}', "is 3, and only 1 and 2 are"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, contents, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, contents)


def times(tmp_path, cells, delimiter=",", **clock):
    rows = [("time", "prompt", "output"), *((f'"{cell}"', "1", "2") for cell in cells)]
    contents = "\n".join(map(delimiter.join, rows)).encode()
    return [entry.arrival for entry in read(tmp_path, contents, clock=Clock(**clock))]


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (("0", "900", "1,500", "12,000"), {"unit": "ms"}, [0, 0.9, 1.5, 12]),
        (("0", "900", "1.500", "12.000"), {"unit": "ms", "delimiter": ";"}, [0, 0.9, 1.5, 12]),
        (("0,25", "1,500"), {}, [0, 1.25]),
        (("1.500", "12.000"), {}, [0, 10.5]),
        (("1,500", "12,000"), {"delimiter": ";"}, [0, 10.5]),
        (("1.000,5", "1.002"), {}, [0, 1.5]),
        (("0", "3000", "90000"), {"is_rescaled": True}, [0, 3000, 90000]),
        (("45000", "45000.001"), {"unit": "days"}, [0, 86.4]),
        (("1700000000000000000", "1700000002000000000"), {}, [0, 2]),
        (("16/11/2023 18:15:46", "16/11/2023 18:15:50.5"), {}, [0, 4.5]),
        (("11/16/2023 11:59:58 AM", "11/16/23 12:00:01 PM"), {}, [0, 3]),
        (("01.11.2023 23:59:59", "02.11.2023 00:00:01,5"), {}, [0, 2.5]),
        (("2023-11-16_18:15:46", "2023-11-16_18:15:47"), {}, [0, 1]),
        (("31/12/23 23:59:59", "01/01/24 00:00:01"), {}, [0, 2]),
        (("16 Nov 2023 18:15:46", "16-Nov-23 18:15:47"), {}, [0, 1]),
        (("2023-11-01 23:59:59 EST", "2023-11-02 00:00:01 EST"), {}, [0, 2]),
        (("01/02/2024 10:00:00", "01/02/2024 10:00:07"), {}, [0, 7]),  # the same either way
        (("12/11/2023 23:59:59", "13/11/2023 00:00:01"), {}, [0, 2]),  # one cell tells for all
        (("01/02/2024 23:59:59", "02/02/2024 00:00:01"), {"date_order": "day-first"}, [0, 2]),
        (("01/02/2024 23:59:59", "01/03/2024 00:00:01"), {"date_order": "month-first"}, [0, 2]),
    ],
)
def test_a_column_of_times_has_one_reading(tmp_path, cells, options, expected):
    assert times(tmp_path, cells, **options) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("1,500", "12,000"), "line 2: .* may be 1500 or 1.500"),
        (("0,5", "1.25"), "line 2: .* another decimal mark than '1.25' in line 3"),
        (("0", "3000", "90000"), "give --time-unit ms"),
        (("45000", "45000.001"), "give --time-unit days"),
        (("01/02/2024 23:59:59", "02/02/2024 00:00:01"), "--date-order day-first or"),
        (("13/11/2023 10:00:01", "11/14/2023 10:00:01"), "line 3: .* order of the rest"),
        (("23-11-16 23:59:59", "23-11-17 00:00:01"), "may begin with its year"),
        (("15:46.7",), "has no date"),
        (("11/16/2023 18:15",) * 11, "has no seconds"),
        (("2023-11-05 01:59:59 EDT", "2023-11-05 01:00:01 EST"), "line 3: .* another zone"),
        (("2023-11-16 18:15:46", "5"), "line 3: .* a number among dates"),
        (("noon",), "cannot be read"),
    ],
)
def test_a_doubt_about_times_is_named(tmp_path, cells, message):
    with pytest.raises(ConfigError, match=message):
        times(tmp_path, cells)


def test_mooncakes_unit_is_asked_for(tmp_path):
    row = b'{"timestamp": %d, "input_length": 9, "output_length": 1, "hash_ids": [0]}\n'
    with pytest.raises(ConfigError, match="--time-unit ms"):
        read(tmp_path, row % 0 + row % 5, timed=True)


OPENAI = {"prompt_tokens": 4044, "completion_tokens": 30, "total_tokens": 4074}
ANTHROPIC = {"cache_read_input_tokens": 3968, "cache_creation_input_tokens": 64}
# Each is a prompt of 4,044 tokens, of which 3,968 were cached, and an answer of 30.
REPLIES = {
    "anthropic": {
        "max_tokens": 99,
        "usage": {
            "input_tokens": 12,
            "output_tokens": 30,
            **ANTHROPIC,
            "cache_creation": {"ephemeral_5m_input_tokens": 64},
        },
    },
    "openai": {
        "usage": {
            **OPENAI,
            "prompt_tokens_details": {"cached_tokens": 3968, "text_tokens": 4044},
            "completion_tokens_details": {"reasoning_tokens": 20},
        }
    },
    "reasoning beside the output": OPENAI
    | {"completion_tokens": 10, "reasoning_tokens": 20, "cached_tokens": 3968},
    "a gateway": {"usage": OPENAI | ANTHROPIC},
    "bedrock": {
        "usage": {"inputTokens": 12, "outputTokens": 30, "totalTokens": 4074}
        | {"cacheReadInputTokens": 3968, "cacheWriteInputTokens": 64}
    },
    "bedrock's log": {
        "input": {"inputTokenCount": 12, "cacheReadInputTokenCount": 3968}
        | {"cacheWriteInputTokenCount": 64},
        "output": {"outputTokenCount": 30},
    },
    "gemini": {
        "usageMetadata": {"promptTokenCount": 4000, "toolUsePromptTokenCount": 44}
        | {"cachedContentTokenCount": 3968, "candidatesTokenCount": 10, "thoughtsTokenCount": 20}
    },
    "opentelemetry": {
        "attributes": {
            "gen_ai.usage.input_tokens": 4044,
            "gen_ai.usage.cache_read.input_tokens": 3968,
            "gen_ai.usage.cache_creation.input_tokens": 64,
            "gen_ai.usage.output_tokens": 30,
            "gen_ai.usage.reasoning.output_tokens": 20,
        }
    },
}
WHOLE = [Entry(4044, 30, 0, ((0, 4074),)), Entry(4044, 30, 0, ((0, 3968), (1, 4074)))]


@pytest.mark.parametrize("form", REPLIES)
def test_a_prompt_in_parts_is_read_whole(tmp_path, form):
    assert read(tmp_path, json.dumps([REPLIES[form]] * 2).encode()) == WHOLE


def test_the_column_of_arrivals_may_be_named(tmp_path):
    contents = b"created,sent,prompt,output\n0,10,1374,44\n90,14.5,396,109\n"
    trace = read(tmp_path, contents, timed=True, roles={"sent": "arrival"})
    assert [entry.arrival for entry in trace] == [0, 4.5]
    with pytest.raises(ConfigError, match="--column NAME=arrival"):
        read(tmp_path, contents.replace(b"created", b"left"), timed=True)
    with pytest.raises(ConfigError, match="two columns as the arrival"):
        read(tmp_path, contents, timed=True, roles={"sent": "arrival", "created": "arrival"})


def test_a_count_that_is_not_understood_is_refused_until_it_is_explained(tmp_path):
    contents = b"usage.input_tokens,system_tokens,reused_tokens,output_tokens,billed_tokens\n"
    contents += b"44,4000,3968,30,7\n" * 2
    roles = {}
    for name, role in (("system", "prompt"), ("reused", "cached"), ("billed", "ignored")):
        with pytest.raises(ConfigError, match=f"line 2: .*--column {name}_tokens=ROLE"):
            read(tmp_path, contents, roles=roles)
        roles[f"{name}_tokens"] = role
    assert read(tmp_path, contents, roles=roles) == WHOLE
    with pytest.raises(ConfigError, match="names other, which the trace does not have"):
        read(tmp_path, contents, roles=roles | {"other": "prompt"})


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (OPENAI | {"total_tokens": 5000}, "total_tokens is 5000, but .* 4074"),
        (OPENAI | {"input_tokens": 12}, "input_tokens is 12, where prompt_tokens is 4044"),
        ({"prompt_tokens": 4044, "output": 30, **ANTHROPIC}, "may or may not be in the prompt"),
    ],
)
def test_counts_that_disagree_are_refused(tmp_path, record, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, json.dumps(record).encode())


def test_an_encoders_trace_needs_only_prompts(tmp_path):
    for contents in (b"id,input_tokens\na,7\n", b"7\n", b'{"input_lens": [7]}'):
        assert read(tmp_path, contents, generates=False) == [Entry(7, 1)]


def common_prefixes(trace):
    """Of each later prompt with the whole of the first request."""
    first = tokens_of(trace[0].shared, 0, trace[0].prompt_tokens + trace[0].output_tokens)
    prompts = (tokens_of(e.shared, i, e.prompt_tokens) for i, e in enumerate(trace[1:], start=1))
    pairs = (zip(first, prompt, strict=False) for prompt in prompts)
    return [[*(a == b for a, b in pair), False].index(False) for pair in pairs]


@pytest.mark.parametrize(
    ("contents", "options", "expected"),
    [
        (
            b'input,output,hash_ids\n600,9,"[1, 2]"\n700,9,1 3\n700,9,\n1100,9,1 2 4',
            {},
            [512, 0, 600],
        ),
        (b"input,output,hash_ids\n40,9,a b c\n40,9,a b d", {}, [32]),
        (b"input,output,hash_ids\n300,9,1 2\n300,9,1 3", {"hash_block_tokens": 100}, [100]),
        (b"input,output,cached_tokens\n100,300,\n90,1,64\n500,1,384", {}, [64, 384]),
        (
            b'{"input": 99, "output": 1}\n{"usage": {"prompt_tokens": 70, "completion_tokens": 1, '
            b'"prompt_tokens_details": {"cached_tokens": 64}}}',
            {},
            [64],
        ),
    ],
)
def test_shared_prefixes(tmp_path, contents, options, expected):
    assert common_prefixes(read(tmp_path, contents, **options)) == expected


def test_a_row_that_a_full_disk_cut_short_is_left_out(tmp_path, log):
    row = b'{"format":"vllm-spyre-trace","version":1,"prompt_tokens":5,"output_tokens":2}\n'
    assert read(tmp_path, row[:9] + b"\n" + row + row[:50] + row + row) == [Entry(5, 2)] * 2
    assert "Line 1 " in log.text and "Line 3 " in log.text
