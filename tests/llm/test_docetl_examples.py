"""DocETL's own example pipelines, with only their paths changed. They are not part of the project."""

import json
from pathlib import Path

import pytest
import yaml
from support.fake_model import marks
from support.model_jobs import inline

EXAMPLES = Path(__file__).parents[3] / "shared/outside/docetl-pipelines"
FIELDS = (
    "text contents transcript app_name concatenated_reviews name email question src extracted_text pdf_url"
)
# A field of each one's result, and its number of rows.
RESULTS = {
    "fallback-models": ("extracted_info", 4),
    "filter-map": ("reply", 4),
    "index-map-reduce": ("top_themes", 1),
    "product-reviews": ("theme_summary", 1),
    "readme-map": ("category", 4),
    "resolve": ("name", 4),
    "retriever": ("answer", 4),
    "split-gather": ("people_and_involvements", 4),
    "tutorial": ("side_effects", 1),
}

pytestmark = pytest.mark.skipif(not EXAMPLES.is_dir(), reason=f"needs DocETL's examples in {EXAMPLES}")


def prepared(name, parsing=False):
    rows = [dict.fromkeys(FIELDS.split(), f"m{at} aspirin") for at in range(4)]
    for row in rows:
        row["extracted_text"] += " and so on" * 3000
    Path("rows.json").write_text(json.dumps(rows))
    pipeline = yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())
    for dataset in pipeline["datasets"].values():
        dataset["path"] = "rows.json"
        if not parsing:
            dataset.pop("parsing", None)
    pipeline["pipeline"]["output"]["path"] = "out.json"
    Path("p.yaml").write_text(yaml.safe_dump(pipeline))


@pytest.mark.parametrize("name", RESULTS)
def test_it_runs_and_every_row_reaches_the_result(model, name):
    prepared(name)
    # Resolve must find the medications alike, so each has a word that the fake embedding knows.
    model.reply = lambda call: {"medication": ["pill"]} if "Extract and list" in call.prompt else None
    dry = inline("--dry-run")
    assert dry.code == 0 and "Not counted" not in dry.out and not model.calls
    rows, (field, count) = inline().rows, RESULTS[name]
    assert len(rows) == count
    assert marks(str([row[field] for row in rows])) == {0, 1, 2, 3}


def test_the_azure_parser_is_refused_by_name():
    prepared("split-gather", parsing=True)
    assert "the parser 'azure_di_read' is not supported" in inline().err
