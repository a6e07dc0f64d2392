import subprocess
import sys
from pathlib import Path


def test_genotype_readers_read_or_reject_mutated_files(tmp_path):
    """The seeds include BCF records on which htslib would abort the process."""
    command = [sys.executable, "-m", "tests.formats.genotypes.fuzzing", tmp_path, "1400", "1560"]
    result = subprocess.run(command, capture_output=True, text=True, check=False, cwd=Path(__file__).parents[3])
    assert result.returncode == 0, result.stderr[-3000:]
    outcomes = [line.split() for line in result.stdout.splitlines()]
    assert [suffix for suffix, _, _ in outcomes] == ["vcf", "bcf", "bgen"]
    assert all(int(read_count) > 5 and int(refused_count) > 5 for _, read_count, refused_count in outcomes)
