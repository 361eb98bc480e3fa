"""Tiny packages, made without a build tool."""

import zipfile


def write_wheel(folder, name, version="1", needs=()):
    """Its one module has VERSION."""
    module = name.replace("-", "_")
    file, info = folder / f"{module}-{version}-py3-none-any.whl", f"{module}-{version}.dist-info"
    facts = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(file, "w") as wheel:
        wheel.writestr(f"{module}.py", f"VERSION = {version!r}")
        lines = [*facts, *(f"Requires-Dist: {each}" for each in needs)]
        wheel.writestr(f"{info}/METADATA", "\n".join(lines) + "\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", f"{module}.py,,\n")
    return file
