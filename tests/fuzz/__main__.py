r"""Fuzz one parser with atheris: `python -m tests.fuzz TARGET --seconds 600`.

The corpus and failing inputs stay in `--folder`. Once a failure is mended, copy its input to
tests/fuzz/failures/TARGET/, where the everyday tests replay it.

With a sanitized build, libFuzzer must be loaded before gcc's libasan, or it sees no coverage:

    site=$(python -c "import atheris; print(atheris.path())")
    g++ -shared -o build/libfuzzer.so -Wl,--whole-archive $site/libclang_rt.fuzzer_no_main.a \
      -Wl,--no-whole-archive
    runtimes="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
    LD_PRELOAD="build/libfuzzer.so $(ls $site/atheris/custom_mutator*.so) $runtimes" \
      ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:verify_asan_link_order=0 \
      PYTHONPATH=build/sanitized python -m tests.fuzz TARGET
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["colibri_py"]):
    from tests.fuzz.json_mutation import mutate_json
    from tests.fuzz.targets import TARGETS

SECONDS_FOR_ONE_INPUT = 20
MOST_MEGABYTES = 3000
LONGEST_INPUT = 16384


def mutate(data, longest, seed):
    """Random bytes seldom stay valid JSON, so half of the mutations work on its values."""
    generator = random.Random(seed)
    mutated = mutate_json(data, generator) if generator.random() < 0.5 else None
    return mutated[:longest] if mutated else atheris.Mutate(data, longest)


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.fuzz", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "colibri-fuzz"))
    options = parser.parse_args()

    folder = options.folder / options.target
    corpus, scratch = folder / "corpus", folder / "scratch"
    corpus.mkdir(parents=True, exist_ok=True)
    scratch.mkdir(exist_ok=True)
    target = TARGETS[options.target](scratch)
    for number, seed in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)

    flags = [
        f"-max_total_time={options.seconds}",
        f"-timeout={SECONDS_FOR_ONE_INPUT}",
        f"-rss_limit_mb={MOST_MEGABYTES}",
        f"-max_len={LONGEST_INPUT}",
        "-len_control=100",  # short inputs first, which a custom mutator turns off
        f"-artifact_prefix={folder}/",
    ]
    atheris.Setup([sys.argv[0], *flags, str(corpus)], target.survive, custom_mutator=mutate)
    atheris.Fuzz()


main()
