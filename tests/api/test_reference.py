import runpy

import pytest

from rayward.api.schema import PRESERVE_UNKNOWN_FIELDS, build_resource_schema
from rayward.api.scheme import MODELS


def test_api_reference_matches_models(pytestconfig):
    page = runpy.run_path(str(pytestconfig.rootpath / "scripts/api_reference.py"))["render_page"]()
    written = (pytestconfig.rootpath / "docs/api.md").read_text()
    assert written == page, "run: python scripts/api_reference.py > docs/api.md"


def iter_undescribed_fields(schema, path):
    schema = schema.get("items") or schema.get("additionalProperties") or schema
    if PRESERVE_UNKNOWN_FIELDS in schema or path.endswith(".conditions"):
        return
    for name, field in schema.get("properties", {}).items():
        if "description" not in field:
            yield f"{path}.{name}"
        yield from iter_undescribed_fields(field, f"{path}.{name}")


@pytest.mark.parametrize("model", MODELS.values())
def test_crd_fields_have_descriptions(model):
    assert set(iter_undescribed_fields(build_resource_schema(model), "")) == {".apiVersion", ".kind", ".metadata"}
