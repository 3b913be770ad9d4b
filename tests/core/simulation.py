"""Accessors that the tests' simulators share."""

import msgspec


class KilledError(Exception):
    """Ends a reconcile between two writes, as a crash of the operator would."""


class StoreAccessors:
    _last_manifest = None

    @property
    def manifest(self):
        """The stored manifest, or the last one after the object was deleted."""
        self._last_manifest = self.store.objects.get((self.kind, self.name)) or self._last_manifest
        return self._last_manifest

    @property
    def now(self):
        return self.store.now

    @now.setter
    def now(self, value):
        self.store.now = value

    @property
    def status(self):
        return self.get_object().status

    @status.setter
    def status(self, value):
        self.manifest["status"] = msgspec.to_builtins(value)

    @property
    def children(self):
        return self.store.get_owned_objects(self.get_object().metadata)
