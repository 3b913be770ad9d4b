"""Validates manifest files, and maps each error to its line."""

import os
from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from rayward.api.meta import KubeObject, Manifest
from rayward.api.validation import FieldError, ValidationContext
from rayward.api.validation.errors import FieldPath, format_value
from rayward.api.validation.manifest import is_rayward_kind, validate_manifest
from rayward.api.yaml_codec import YamlDocument, YamlError
from rayward.manifests.files import STDIN, find_files, read_file
from rayward.manifests.objects import find_objects, is_manifest_like, validate_request, validate_type_fields
from rayward.manifests.stream import find_undecodable_lines, load_documents


class FileDiagnostic(Struct, kw_only=True):
    file: str
    line: int
    severity: Literal["error", "warning"]
    object: str = ""
    field: str = ""
    message: str
    hint: str = msgspec.field(name="mend", default="")


class LocatedObject(Struct):
    """A decoded object and its position in a file."""

    file: str
    line: int
    label: str
    resource: KubeObject


class CheckResult(Struct):
    files: int = 0
    objects: int = 0
    diagnostics: list[FileDiagnostic] = []
    valid_objects: list[LocatedObject] = []
    """The objects that have no error."""

    def count_severity(self, severity: str) -> int:
        return sum(diagnostic.severity == severity for diagnostic in self.diagnostics)


def check_files(paths: Sequence[str], context: ValidationContext) -> CheckResult:
    result, named_paths, has_documents = CheckResult(), set(paths), False
    for path in find_files(paths):
        result.files += 1
        file = _format_file_name(path)
        documents, read_errors = _read_documents(path, file)
        has_documents |= bool(documents or read_errors)
        if path in named_paths or any(is_manifest_like(document.value) for document in documents):
            for document in documents:
                diagnostics = [*_check_objects(result, file, document, context), *_list_text_warnings(file, document)]
                result.diagnostics += sorted(diagnostics, key=lambda diagnostic: diagnostic.line)
        elif documents:
            message, hint = "is skipped, because it has no Kubernetes object", "do not pass it to kubectl"
            result.diagnostics.append(FileDiagnostic(file=file, line=1, severity="warning", message=message, hint=hint))
        result.diagnostics += read_errors
    if not has_documents:
        file, hint = _format_file_name(paths[0]), "check the path, or the command that generates it"
        result.diagnostics.append(
            FileDiagnostic(file=file, line=1, severity="error", message="has no object", hint=hint)
        )
    return result


def _format_file_name(path: str) -> str:
    # Undecodable bytes in a file name cannot be printed or encoded as JSON.
    return "<stdin>" if path == STDIN else os.fsencode(path).decode(errors="replace")


def _read_documents(path: str, file: str) -> tuple[list[YamlDocument], list[FileDiagnostic]]:
    """Return the non-empty documents in `path` up to the first error, and that error."""
    documents: list[YamlDocument] = []
    try:
        documents += (document for document in load_documents(read_file(path)) if document.value is not None)
    except OSError as error:
        line, message, hint = 1, f"cannot be read ({error.strerror})", "check its path and permissions"
    except YamlError as error:
        line, message, hint = error.line, error.cause, error.hint
    else:
        return documents, []
    return documents, [FileDiagnostic(file=file, line=line, severity="error", message=message, hint=hint)]


def _check_objects(
    result: CheckResult, file: str, document: YamlDocument, context: ValidationContext
) -> Iterator[FileDiagnostic]:
    """Yield the errors of the objects in `document`, and record the Ray objects in `result`."""
    for found in find_objects(document.value):
        if isinstance(found, FieldError):
            yield _build_diagnostic(found, file, document.find_line(found.path), "")
            continue
        (path, manifest), label = found, _format_label(found.manifest)
        errors = list(validate_type_fields(manifest))
        if is_rayward_kind(manifest):
            result.objects += 1
            resource, ray_errors = validate_manifest(manifest, context)
            errors = ray_errors if resource or not errors else errors
            if resource and not any(map(FieldError.is_blocking, errors)):
                errors += validate_request(manifest, resource)
            if resource and not any(map(FieldError.is_blocking, errors)):
                result.valid_objects.append(LocatedObject(file, document.find_line(path), label, resource))
        yield from (_build_diagnostic(error, file, _find_error_line(document, path, error), label) for error in errors)


def _list_text_warnings(file: str, document: YamlDocument) -> Iterator[FileDiagnostic]:
    """Yield a warning for each part of `document` that kubectl silently drops or changes."""
    warnings = [
        (line, f"the key {format_value(key)} is duplicated, and only this value is used", "remove the duplicate")
        for line, key in document.repeated_keys
    ]
    warnings += (
        (line, "the value has bytes that are not UTF-8, which kubectl replaces with U+FFFD", "save the file as UTF-8")
        for line in find_undecodable_lines(document)
    )
    if document.ignored_line:
        message = "kubectl ignores the text from here to the next line that starts with ---"
        warnings.append((document.ignored_line, message, "correct the indentation, or add that separator"))
    for line, message, hint in warnings:
        yield FileDiagnostic(file=file, line=line, severity="warning", message=message, hint=hint)


def _build_diagnostic(field_error: FieldError, file: str, line: int, label: str) -> FileDiagnostic:
    return FileDiagnostic(
        file=file,
        line=line,
        severity="error" if field_error.is_blocking() else "warning",
        object=label,
        field=field_error.field if field_error.path else "",
        message=field_error.message,
        hint=field_error.hint,
    )


def _find_error_line(document: YamlDocument, path: FieldPath, field_error: FieldError) -> int:
    line = document.find_line((*path, *field_error.path))
    return line + field_error.text_line if line in document.block_lines else line


def _format_label(manifest: Manifest) -> str:
    metadata = manifest.get("metadata")
    name = (metadata.get("name") or metadata.get("generateName")) if isinstance(metadata, dict) else None
    parts = (part for part in (manifest.get("kind"), name) if isinstance(part, str))
    return "/".join(format_value(part).strip("'") for part in parts)
