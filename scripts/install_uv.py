"""Install the uv version in requirements.lock next to this interpreter, without pip, which Debian's Python lacks."""

import hashlib
import io
import json
import platform
import re
import sys
import urllib.request
import zipfile
from pathlib import Path
from urllib.parse import urljoin

INDEX = "https://pypi.org/simple/uv/"


def main() -> None:
    version = re.findall(r"^uv==(\S+)", Path("requirements.lock").read_text(), re.MULTILINE)[0]
    system = {"linux": "manylinux", "darwin": "macosx"}[sys.platform]
    wheel_pattern = re.compile(rf"uv-{re.escape(version)}-py3-none-{system}.*_{platform.machine()}\b.*whl")
    request = urllib.request.Request(INDEX, headers={"Accept": "application/vnd.pypi.simple.v1+json"})
    with urllib.request.urlopen(request, timeout=60) as response:
        wheel = next(file for file in json.load(response)["files"] if wheel_pattern.fullmatch(file["filename"]))
    with urllib.request.urlopen(urljoin(INDEX, wheel["url"]), timeout=180) as response:
        content = response.read()
    if hashlib.sha256(content).hexdigest() != wheel["hashes"]["sha256"]:
        sys.exit(f"{wheel['filename']} does not match its checksum.")
    uv = Path(sys.executable).with_name("uv")
    uv.write_bytes(zipfile.ZipFile(io.BytesIO(content)).read(f"uv-{version}.data/scripts/uv"))
    uv.chmod(0o755)


if __name__ == "__main__":
    main()
