"""The operators other than reduce, datasets and retrievers."""

import json
from pathlib import Path

import pytest
from support.fake_model import Error
from support.model_jobs import documents, docx, here, inline, local, mapper, pdf, reduce, run, write

from mrtree.llm import tokens

KEEP = mapper(type="filter", output={"schema": {"keep": "bool"}})


def op(kind, **settings):
    return {"name": kind, "type": kind, **settings}


def code(kind, body, **settings):
    return op(kind, code=f"def transform(it):\n    return {body}", **settings)


def test_map_merges_its_answer_over_the_row_in_input_order(model):
    model.reply = lambda call: {"text": "new"} if 1 in call.marks else None
    rows = run(documents(30, 0, id=range(30)), mapper(output={"schema": {"text": "str"}})).rows
    assert rows == [{"text": "new" if at == 1 else f"m{at}", "id": at} for at in range(30)]


def test_map_options(model):
    output = {"schema": {"note": "str"}, "n": 2}
    rows = run(
        documents(5, 0), mapper(limit=2, output=output, drop_keys=["text"], enable_observability=True)
    ).rows
    assert rows == [
        {"note": f"m{at}", "_observability_read": {"prompt": f"Read m{at} "}} for at in (0, 0, 1, 1)
    ]
    assert len(model.calls) == 4


def test_a_map_may_only_drop_keys(model):
    assert run([{"a": 1, "b": 2}], op("map", drop_keys=["a"])).rows == [{"b": 2}] and not model.calls


def test_a_documents_text_is_never_a_template(model):
    run([{"text": "{{ 6 * 7 }} \ud800"}], mapper())
    assert model.calls[0].prompt == "Read {{ 6 * 7 }} \\ud800"


def test_a_row_that_fails_is_named_unless_skip_on_error_tolerates_it(model):
    model.window = 300
    write([*documents(2), {"text": "word " * 900}], mapper())
    done = local()
    assert done.code == 3 and "rows.json:3" in done.err and "needs a split" in done.err
    write([*documents(2), {"text": "word " * 900}], mapper(skip_on_error=True))
    assert len(local().rows) == len(model.paid) == 2
    assert len(json.loads(here("status", "job", "--json").out)["failures"]) == 1


def test_batch_prompt_answers_several_rows_and_prompt_the_rest(model):
    def reply(call):
        return (
            {"results": [{"note": f"batch {at}"} for at in sorted(call.marks)]}
            if "results" in call.fields
            else None
        )

    model.reply = reply
    batch = {"batch_prompt": "{% for row in inputs %}{{ row.text }}{% endfor %}", "max_batch_size": 5}
    rows = run(documents(5), mapper(validate=["output['note'] != 'batch 3'"], **batch)).rows
    assert [row["note"] for row in rows] == ["batch 0", "batch 1", "batch 2", "m3", "batch 4"]
    assert len(model.calls) == 2


def test_max_batch_size_alone_limits_the_calls_in_flight(model):
    model.delay = 0.05
    run(documents(8), mapper(max_batch_size=2), options=("--concurrency", 8))
    assert model.most_in_flight <= 2


def test_filter_keeps_rows_as_they_were_and_stops_at_its_limit(model):
    model.reply = lambda call: {"keep": min(call.marks) % 3 == 0}
    assert run(documents(50), KEEP | {"limit": 3}).rows == documents(7)[::3]
    assert len(model.calls) == 7
    assert run(documents(50), KEEP).rows == documents(50)[::3]


def test_parallel_map_joins_its_prompts(model):
    model.reply = lambda call: {"b": 7} if "rule" in call.text else None
    prompts = [
        {"prompt": "A {{ input.text }}", "output_keys": ["a"]},
        {"prompt": "B {{ input.text }}", "output_keys": ["b"], "model": "other"},
    ]
    settings = {"output": {"schema": {"a": "str", "b": "int"}}, "validate": ["output['b'] > 1"]}
    assert run(documents(1, 0), op("parallel_map", prompts=prompts, **settings)).row == {
        "text": "m0 ",
        "a": "m0",
        "b": 7,
    }
    assert sorted((call.prompt[0], call.body["model"]) for call in model.calls) == [
        ("A", "gpt-4o-mini"),
        ("B", "other"),
        ("B", "other"),
    ]


@pytest.mark.parametrize(
    ("value", "settings", "expected"),
    [
        ([1, [2]], {}, [{"x": 1}, {"x": [2]}]),
        ([1, [2, [3]]], {"recursive": True}, [{"x": 1}, {"x": 2}, {"x": 3}]),
        ([[2, [3]]], {"recursive": True, "depth": 2}, [{"x": 2}, {"x": [3]}]),
        ([], {}, []),
        ([], {"keep_empty": True}, [{"x": None}]),
        ({"a": 1, "b": 2}, {"expand_fields": ["a", "c"]}, [{"x": {"a": 1, "b": 2}, "a": 1, "c": None}]),
        ([{"a": 1}], {"recursive": True}, [{"x": {"a": 1}, "a": 1}]),
    ],
)
def test_unnest(value, settings, expected):
    assert run([{"x": value}], op("unnest", unnest_key="x", **settings)).rows == expected


def test_split_by_tokens_loses_nothing_and_its_ids_are_stable():
    split = op("split", split_key="text", method="token_count", method_kwargs={"num_tokens": 20})
    [one] = documents(1, 100)
    chunks = run([one, one], split).rows
    ids = list(dict.fromkeys(chunk["split_id"] for chunk in chunks))
    own = [chunk for chunk in chunks if chunk["split_id"] == ids[0]]
    assert len(ids) == 2 and "".join(chunk["text_chunk"] for chunk in own) == one["text"]
    assert [chunk["split_chunk_num"] for chunk in own] == list(range(1, len(own) + 1))
    assert max(tokens.count(chunk["text_chunk"]) for chunk in chunks) <= 20
    assert run([{"text": ""}, one, one], split).rows[1:] == chunks


def test_split_by_delimiter():
    sizes = {"delimiter": "|", "num_splits_to_group": 2}
    rows = run(
        [{"text": "a|b| |c"}], op("split", split_key="text", method="delimiter", method_kwargs=sizes)
    ).rows
    assert [row["text_chunk"] for row in rows] == ["a|b", "c"]


def test_gather_shows_neighbours_and_sections():
    headers = {0: [{"header": "Top", "level": 1}], 1: [{"header": "Sub", "level": 2}]}
    rows = [
        {"doc": 1, "n": at, "t": f"text{at}", "s": f"gist{at}", "h": headers.get(at, [])} for at in range(6)
    ]
    sides = {
        "previous": {"head": {"count": 1}, "tail": {"count": 1}},
        "next": {"middle": {"content_key": "s"}},
    }
    keys = {"content_key": "t", "doc_id_key": "doc", "order_key": "n", "doc_header_key": "h"}
    gathered = run(rows[::-1], op("gather", peripheral_chunks=sides, main_chunk_end="END", **keys)).rows
    assert gathered[4]["t_rendered"].split("\n") == [
        *("--- Previous Context ---", "[Chunk 0]", "text0", "[... 10 characters skipped ...]"),
        *("[Chunk 3]", "text3", "--- End Previous Context ---", ""),
        *("_Current Section:_ # Top > ## Sub", "--- Begin Main Chunk ---", "text4", "END", ""),
        *("--- Next Context ---", "[Chunk 5 (Summary)]", "gist5", "--- End Next Context ---"),
    ]


def test_code_operators():
    rows = run(
        [{"n": n, "junk": 0} for n in range(20)],
        code("code_map", "{'odd': it['n'] % 2}", drop_keys=["junk"], limit=9),
        code("code_filter", "it['n'] > 1", limit=5),
        code("code_reduce", "{'total': sum(row['n'] for row in it)}", reduce_key="odd", pass_through=True),
    ).rows
    assert rows == [
        {"total": 12, "odd": 0, "n": 2, "_counts_prereduce_code_reduce": 3},
        {"total": 8, "odd": 1, "n": 3, "_counts_prereduce_code_reduce": 2},
    ]


NAMES = [{"name": name} for name in ("Ann Lee", "Bob Ray", "Ann Leigh", "ann lee", "Cat Poe")]
RESOLVE = op(
    "resolve",
    comparison_prompt="{{ input1.name }}|{{ input2.name }}",
    resolution_prompt="{{ inputs | map(attribute='name') | join('+') }}",
    output={"schema": {"name": "str"}},
)


@pytest.mark.parametrize(
    ("blocking", "comparisons"),
    [
        ({}, 6),
        ({"blocking_threshold": 0.4}, 1),
        ({"blocking_conditions": ["input1['name'][0] == input2['name'][0]"]}, 1),
        ({"blocking_threshold": 0, "limit_comparisons": 2}, 2),
    ],
)
def test_resolve_gives_a_cluster_one_value(model, blocking, comparisons):
    model.reply = lambda call: (
        {"is_match": call.prompt.count("Ann") == 2} if "|" in call.prompt else {"name": call.prompt}
    )
    rows = run(NAMES, RESOLVE | blocking | {"comparison_model": "quick", "resolution_model": "wise"}).rows
    assert [row["name"] for row in rows] == ["Ann Lee+Ann Leigh+ann lee"] * 3 + ["Bob Ray", "Cat Poe"]
    assert rows[1]["_kv_pairs_preresolve_resolve"] == {"name": "Ann Leigh"}
    assert [call.body["model"] for call in model.calls] == ["quick"] * comparisons + ["wise"]


def test_resolve_without_blocking_compares_near_neighbours_only(model):
    model.reply = lambda call: {"is_match": False}
    rows = [{"name": f"{a * 3} {b * 3}"} for a in "abcde" for b in "fghijk"]
    assert run(rows, RESOLVE).rows == rows
    assert 150 <= len(model.calls) <= 300


def test_resolve_skips_pairs_that_are_already_joined(model):
    run(NAMES, RESOLVE | {"compare_batch_size": 1})
    assert sum("is_match" in call.fields for call in model.calls) == 3


def dataset(path, **more):
    return {"datasets": {"rows": {"type": "file", "path": path, **more}}}


def test_datasets_of_each_format():
    import pyarrow.parquet

    rows = [{"text": "é, 1"}, {"text": "two"}]
    Path("d.csv").write_text('\ufefftext\r\n"é, 1"\r\ntwo\r\n')
    Path("d.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "d.parquet")
    tops = [dataset(f"d.{suffix}") for suffix in ("csv", "jsonl", "parquet")] + [dataset(rows, type="memory")]
    for top in tops:
        assert run([], mapper(drop_keys=["note"]), **top).rows == rows


def test_a_folder_is_a_dataset():
    Path("d/sub").mkdir(parents=True)
    Path("d/sub/b.pdf").write_bytes(pdf("from a PDF"))
    Path("d/a.txt").write_text("plain")
    Path("d/.hidden").write_text("no")
    assert run([], mapper(drop_keys=["note"]), **dataset("d")).rows == [
        {"path": "d/a.txt", "filename": "a.txt", "text": "plain"},
        {"path": "d/sub/b.pdf", "filename": "b.pdf", "text": "from a PDF"},
    ]


def test_parsers_read_the_files_that_rows_name_and_notice_a_change():
    Path("a.txt").write_text("one two")
    Path("a.docx").write_bytes(docx("typed", "cell"))
    parsing = [
        {"function": "txt_to_string", "input_key": "plain", "output_key": "text"},
        {"function": "docx_to_string", "input_key": "word", "output_key": "word"},
        {"function": "words", "function_kwargs": {"gap": " "}},
    ]
    tool = {
        "name": "words",
        "function_code": "def words(row, gap): return [{'w': w} for w in row['text'].split(gap)]",
    }
    rows = run(
        [{"plain": "a.txt", "word": "a.docx"}], parsing_tools=[tool], **dataset("rows.json", parsing=parsing)
    ).rows
    assert [row["w"] for row in rows] == ["one", "two"] and "typed" in rows[0]["word"]
    Path("a.txt").write_text("three")
    assert inline().row["w"] == "three"


def test_steps_chain_and_one_without_input_gets_an_empty_row():
    steps = [
        {"name": "unused", "input": "rows", "operations": ["read"]},
        {"name": "one", "operations": ["code_map"]},
        {"name": "two", "input": "one", "operations": ["read"]},
    ]
    done = run(documents(3), code("code_map", "{'text': 'm9'}"), mapper(), steps=steps)
    assert done.rows == [{"text": "m9", "note": "m9"}] and "unused is not run" in done.err


FACTS = ["ferries cancelled storms", "storms storms bring waves", "dogs travel free", "storm shelter"]


def retrieved(question, dataset="facts", steps=(), operations=(), **settings):
    Path("facts.json").write_text(json.dumps([{"fact": fact} for fact in settings.pop("facts", FACTS)]))
    phrases = {"index_phrase": "{{ input.fact }}", "query_phrase": "{{ input.text }}"}
    retriever = {"type": "lancedb", "dataset": dataset, "index_types": ["hybrid"], "fts": phrases, **settings}
    row = run(
        [{"text": question}],
        mapper(prompt="{{ retrieval_context }}", retriever="kb", save_retriever_output=True),
        *operations,
        datasets={"facts": {"type": "file", "path": "facts.json"}},
        retrievers={"kb": retriever},
        steps=[*steps, {"name": "step", "input": "rows", "operations": ["read"]}],
    ).row
    return [line.partition("] ")[2] for line in row["_read_retrieved_context"].split("\n")]


def test_retrievers_search_by_words_by_embedding_or_both(model):
    assert retrieved('"dog" AND (', query={"mode": "fts"}) == ["dogs travel free"] and not model.embeddings
    assert retrieved("storm", query={"mode": "embedding", "top_k": 1}) == ["storm shelter"]
    assert set(retrieved("storm", query={"top_k": 2})) == {"storm shelter", FACTS[1]}
    assert sum(len(call.body["input"]) for call in model.embeddings) == len(FACTS) + 1


def test_a_retriever_notices_new_facts():
    assert retrieved("cats", index_types=["fts"]) == [""]
    assert retrieved("cats", index_types=["fts"], facts=["cats pay"]) == ["cats pay"]


def test_a_retriever_can_index_an_earlier_step(model):
    model.reply = lambda call: {"fact": f"Note that {call.prompt}"} if call.fields == ["fact"] else None
    rewrite = mapper(name="rewrite", prompt="{{ input.fact }}", output={"schema": {"fact": "str"}})
    step = {"name": "notes", "input": "facts", "operations": ["rewrite"]}
    assert retrieved("dogs", "notes", [step], [rewrite], index_types=["fts"]) == [
        "Note that dogs travel free"
    ]
    model.reply = lambda call: Error(400, "refused")
    assert "cannot be indexed: rewrite, facts.json:1" in inline("--fresh").err


def test_why_shows_the_answers_down_to_the_rows():
    run(documents(4, team="ab"), mapper(), reduce(reduce_key="team", fold_batch_size=1))
    lines = [line.lstrip("│├└─ ") for line in here("why", "job", "b").out.splitlines()]
    assert lines[-7:] == [
        'sum, level 2, of 2 inputs: {"summary": "m1 m3"}',
        'sum, level 1, of 1 input: {"summary": "m1"}',
        *('read: {"note": "m1"}', "rows.json:2"),
        'sum, level 1, of 1 input: {"summary": "m3"}',
        *('read: {"note": "m3"}', "rows.json:4"),
    ]
