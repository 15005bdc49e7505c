"""Loads a kernel from a spec file: it reads the source, and finds the data and the reference that the spec names."""

from pathlib import Path

from farm.files.reading import locate
from farm.records.errors import blaming
from farm.spec.kernel import Kernel
from farm.spec.reading import read_toml
from farm.spec.reference import find_reference
from farm.spec.schema import SpecFile
from farm.spec.sources import gather


def load_kernel(path: Path) -> Kernel:
    spec, folder = read_toml(path, SpecFile), path.absolute().parent
    source = generator = None
    with blaming(path):
        if spec.op:
            from farm.spec.generator import load_generator  # a hand-written kernel need not load the compiler

            files = list((generator := load_generator(spec, folder)).files)
        else:
            source, files = gather(folder, spec.source, spec.flags, spec.macro_texts)
        reference = find_reference(folder, spec.reference) if spec.reference else None
    data = {arg.name: locate(folder, arg.file) for arg in spec.args if arg.file}
    files += [path, *data.values(), *(reference.files if reference else ())]
    return Kernel(spec, source=source, generator=generator, data=data, reference=reference, path=path, files=files)
