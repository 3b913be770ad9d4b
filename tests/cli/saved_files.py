"""Manifest files as editors, shells and generators save them, and seeded mutations of valid ones."""

import codecs
import json
import random

from rayward.api.yaml_codec import dump_all
from tests.api.manifests import (
    HEAD,
    REMOVE,
    WORKERS,
    build_cluster,
    build_cron_job,
    build_job,
    build_policy,
    build_service,
)

BOM = "\N{BYTE ORDER MARK}"
CLUSTER, JOB = dump_all([build_cluster()]), dump_all([build_job()])
CLUSTER_JSON, JOB_JSON = json.dumps(build_cluster()), json.dumps(build_job())
UNTYPED_JOB = build_job({"kind": REMOVE, "apiVersion": REMOVE})
OWNER = {"apiVersion": "v1", "kind": "ConfigMap", "name": "a", "uid": "1", "controller": True}


def dump_cluster(changes):
    return dump_all([build_cluster(changes)])


def build_list(*items, kind="List", api_version="v1"):
    return {"apiVersion": api_version, "kind": kind, "items": list(items)}


def indent_text(text):
    return "".join(f"  {line}" for line in text.splitlines(keepends=True))


ACCEPTED_FILES = {
    "plain": CLUSTER,
    "CRLF": f"{CLUSTER}---\n{JOB}".replace("\n", "\r\n"),
    "CR": CLUSTER.replace("\n", "\r"),
    "no final newline": CLUSTER.rstrip(),
    "byte-order mark": BOM + CLUSTER,
    "byte-order marks after separators": f"{BOM}{CLUSTER}---\n{BOM}{JOB}",
    "byte-order mark before comment": f"{BOM}{CLUSTER}---\r\n{BOM}# job\n{JOB}",
    "UTF-16LE": f"{CLUSTER}---\n{JOB}".encode("utf-16"),
    "UTF-16BE JSON stream": codecs.BOM_UTF16_BE + (CLUSTER_JSON + JOB_JSON).encode("utf-16-be"),
    "Latin-1 comment": f"# café\n{CLUSTER}".encode("latin-1"),
    "Windows-1252 value": dump_cluster({"metadata.annotations": {"note": "5 € café"}}).encode("cp1252"),
    "Shift JIS comment": f"# クラスタ\n{CLUSTER}".encode("shift-jis"),
    "empty documents": f"---\n---\n# comment\n--- # comment\n{CLUSTER}---  \nnull\n---",
    "comment without space after separator": f"{CLUSTER}---# job\n{JOB}",
    "document end": f"{CLUSTER}...\n---\n{JOB}...\n",
    "text after document end": f"{CLUSTER}...\n{JOB}",
    "indented": indent_text(CLUSTER),
    "text after indented document": indent_text(CLUSTER) + JOB,
    "concatenated without separator": CLUSTER + JOB,
    "flow style": CLUSTER_JSON.replace('"kind"', "kind"),
    "JSON with tabs": json.dumps(build_cluster(), indent="\t"),
    "JSON with byte-order mark": BOM + CLUSTER_JSON,
    "JSON with trailing comma": CLUSTER_JSON[:-1] + ",}",
    "JSON with colon on next line": json.dumps(build_cluster(), indent=1, separators=(",", "\n:")),
    "JSON escapes": json.dumps(build_cluster({"metadata.annotations": {"a": '\N{ROCKET}\x85"\\}\n{\ud83d'}})),
    "JSON with DEL": json.dumps(build_cluster({"metadata.annotations": {"a": "\x7f\u2028 b"}}), ensure_ascii=False),
    "JSON with integral float": json.dumps(build_cluster({f"{WORKERS}.replicas": 2.0})),
    "JSON stream without whitespace": CLUSTER_JSON + JOB_JSON,
    "JSON stream with blank lines": f"\n {CLUSTER_JSON}\r\n\r\n\t{JOB_JSON} null\n",
    "JSON with separator": f"{CLUSTER_JSON}\n---\n{JOB_JSON}",
    "JSON then YAML": f"{CLUSTER_JSON}\n{JOB}",
    "List": dump_all([build_list(build_cluster(), build_job())]),
    "typed list": dump_all([build_list(UNTYPED_JOB, kind="RayJobList", api_version="ray.io/v1")]),
    "empty List": dump_all([build_list(), build_cluster()]),
    "other kind": dump_all([{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}}, build_job()]),
    "upper-case annotation prefix": dump_cluster({"metadata.annotations": {"Example.com/Note": "a"}}),
    "long label prefix": dump_cluster({"metadata.labels": {"a" * 70 + ".com/b": "a"}}),
    "100 kB of annotations": dump_cluster({"metadata.annotations": {"a": "x" * 100_000}}),
    "null metadata fields": dump_cluster({"metadata.labels": None, "metadata.creationTimestamp": None}),
    "exported": dump_cluster({"metadata.uid": "1", "metadata.resourceVersion": "5", "status": {"state": "ready"}}),
    "status of wrong type": dump_cluster({"status": {"state": 1}}),
    "owner and finalizer": dump_cluster({"metadata.ownerReferences": [OWNER], "metadata.finalizers": ["a.io/b"]}),
}

REJECTED_FILES = {
    "empty": "",
    "only comments": "# a\n---\n",
    "top-level list": dump_all([[build_cluster()]]),
    "top-level list with error": dump_all([[build_cluster({f"{WORKERS}.replicas": "x"})]]),
    "JSON array": f"[{CLUSTER_JSON}]",
    "text document": f"Release notes\n---\n{CLUSTER}",
    "values document": f"{CLUSTER}---\nreplicas: 1\n",
    "empty mapping": f"{CLUSTER}---\n{{}}\n",
    "misspelled type keys": CLUSTER.replace("kind:", "Kind:").replace("apiVersion:", "apiversion:"),
    "misspelled kind key": CLUSTER.replace("kind:", "knid:"),
    "no type keys": dump_all([UNTYPED_JOB]),
    "misspelled group": dump_cluster({"apiVersion": "ray.oi/v1"}),
    "legacy group": dump_cluster({"apiVersion": "cluster.ray.io/v1"}),
    "other kind without apiVersion": f"{CLUSTER}---\nkind: ConfigMap\nmetadata: {{name: a}}\n",
    "text after separator": f"{CLUSTER}--- {JOB_JSON}\n",
    "long separator": f"{CLUSTER}-----\n{JOB}",
    "directive": f"%YAML 1.1\n---\n{CLUSTER}",
    "alias of other document": f"{CLUSTER.replace('metadata:', 'metadata: &a')}---\n{JOB}metadata: *a\n",
    "byte-order mark before separator": f"{CLUSTER}{BOM}---\n{JOB}",
    "byte-order mark without separator": f"{CLUSTER}{BOM}{JOB}",
    "UTF-16 without byte-order mark": CLUSTER.encode("utf-16-le"),
    "UTF-32": CLUSTER.encode("utf-32"),
    "end-of-file character": CLUSTER + "\x1a",
    "tabs": CLUSTER.replace("  ", "\t"),
    "no-break spaces": CLUSTER.replace("  ", "\N{NO-BREAK SPACE}" * 2),
    "Markdown fence": f"```yaml\n{CLUSTER}```\n",
    "truncated JSON stream": CLUSTER_JSON + JOB_JSON + JOB_JSON[:-1],
    "JSON stream then YAML": f"{CLUSTER_JSON}\n{JOB_JSON}\n---\n{JOB}",
    "List without items": f"{CLUSTER}---\napiVersion: v1\nkind: List\n",
    "nested List": dump_all([build_list(build_list(build_job()))]),
    "List of text": dump_all([build_list("a", build_job())]),
    "List with untyped item": dump_all([build_list(UNTYPED_JOB)]),
    "List with mapping of items": dump_all([build_list() | {"items": build_job()}]),
    "List with error": dump_all([build_list(build_job({"spec.suspend": "x"}))]),
    "annotation key": dump_cluster({"metadata.annotations": {"my note": "a"}}),
    "annotation key with two slashes": dump_cluster({"metadata.annotations": {"a/b/c": "a"}}),
    "numeric annotation": dump_cluster({"metadata.annotations": {"a": 1}}),
    "300 kB of annotations": dump_cluster({"metadata.annotations": {"a": "é" * 150_000}}),
    "4 MB object": dump_cluster({f"{HEAD}.rayStartParams": {"temp-dir": "x" * 4_000_000}}),
    "finalizer": dump_cluster({"metadata.finalizers": ["my finalizer"]}),
    "conflicting finalizers": dump_cluster({"metadata.finalizers": ["orphan", "foregroundDeletion"]}),
    "owner without UID": dump_cluster({"metadata.ownerReferences": [OWNER | {"uid": ""}]}),
    "misspelled owner field": dump_cluster({"metadata.ownerReferences": [OWNER | {"controler": True}]}),
    "two controllers": dump_cluster({"metadata.ownerReferences": [OWNER, OWNER | {"uid": "2"}]}),
    "generateName beside name": dump_cluster({"metadata.generateName": "Demo_"}),
    "unknown status field": dump_cluster({"status": {"phase": "Running"}}),
}

_INSERTIONS = (*" \t\n\r:-#'\"{}[],&*!|>%@?~\\é\xa0", BOM, "\n---\n", "\n...\n", "\n--- ", ": ", "- ", "null", "0")
_VALUES = (None, "", "x y", "1", 0, -1, 1.5, 2**31, True, [], ["a"], [None], [{}], {}, {"a": "b"}, {"a": None}, REMOVE)
_METADATA = {"metadata.labels": {"team": "a"}, "metadata.annotations": {"a.io/b": "c"}}


def generate_mutation(seed):
    """Return a valid file with one random change to a field, a line or a character."""
    rng = random.Random(seed)
    manifest = rng.choice([build_cluster, build_job, build_service, build_cron_job, build_policy])(_METADATA)
    mutation = rng.choice(["field", "field", "line", "character"])
    if mutation == "field":
        _edit_field(rng, manifest)
    text = rng.choice([dump_all([manifest]), dump_all([manifest]), json.dumps(manifest, indent=1)])
    lines = text.splitlines(keepends=True)
    index = rng.randrange(len(lines))
    if mutation == "line":
        lines[index] = rng.choice(["", lines[index] * 2, f"  {lines[index]}", lines[index].removeprefix("  ")])
    elif mutation == "character":
        column = rng.choice([0, len(lines[index]) - 1, rng.randrange(len(lines[index]))])
        lines[index] = lines[index][:column] + rng.choice(_INSERTIONS) + lines[index][column + rng.randrange(2) :]
    return "".join(lines).encode(rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "latin-1"]), errors="ignore")


def _edit_field(rng, manifest):
    containers, fields = [manifest], []
    for container in containers:
        for key in list(container) if isinstance(container, dict) else range(len(container)):
            fields.append((container, key))
            containers += [container[key]] * isinstance(container[key], dict | list)
    container, key = rng.choice(fields[: rng.choice([12, len(fields)])])
    if isinstance(key, str) and rng.random() < 0.3:
        container[rng.choice([key.title(), key[:-1], f"{key} "])] = rng.choice([None, container.pop(key)])
    elif (value := rng.choice(_VALUES)) is REMOVE:
        del container[key]
    else:
        container[key] = value
