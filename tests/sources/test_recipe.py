import re
import shlex

from support.cli import ROOT, SAMPLES


def test_the_recipe_for_s3_gives_what_the_local_logs_give(bucket, s3, mr):
    page = (ROOT / "docs/recipes.md").read_text().replace("s3://my-bucket", bucket)
    mr.write("report.py", re.search(r"# report.py\n(.*?)```", page, re.DOTALL)[1])
    for log in (SAMPLES / "logs").iterdir():
        s3.put(f"{bucket}/logs/{log.name}", log.read_bytes())
    mr(*shlex.split(re.search(r"^\$ mrtree (.*)", page, re.MULTILINE)[1]))
    local = mr("run", "report.py", SAMPLES / "logs", "--format=csv").stdout
    assert s3.objects(bucket)["reports/pages.csv"].decode() == local and local.count("\n") > 5
