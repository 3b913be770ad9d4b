"""Shell completion of object names."""

from collections.abc import Iterable

from rayward.cli.kube_flags import KubeFlags, create_completer
lazy from rayward.diagnostics.lookup import InvalidTargetError, list_objects


@create_completer
def complete_names(kube_flags: KubeFlags, incomplete: str) -> Iterable[str]:
    prefix = "".join(incomplete.rpartition("/")[:2])
    try:
        objects, _ = list_objects(kube_flags.client, kube_flags.namespace, kind_name=prefix.rstrip("/"))
    except InvalidTargetError:
        return []
    return (prefix + obj.metadata.name for obj in objects)
