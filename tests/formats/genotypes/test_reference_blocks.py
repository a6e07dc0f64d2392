import numpy as np
import pytest

import ooc
from tests.formats.genotypes.helpers import (
    assert_genotypes_equal,
    compress_bgzf,
    convert_to_bcf,
    format_calls_as_vcf,
    open_files,
    run_plink2,
)

NAN = np.nan
GVCF = """\
##fileformat=VCFv4.2
##contig=<ID=2>
##INFO=<ID=END,Number=1,Type=Integer,Description="">
##INFO=<ID=CIEND,Number=1,Type=Integer,Description="">
##FORMAT=<ID=GT,Number=1,Type=String,Description="">
##FORMAT=<ID=DP,Number=1,Type=Integer,Description="">
##FORMAT=<ID=MIN_DP,Number=1,Type=Integer,Description="">
#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a b
2 10 . A <NON_REF> . . END=19 GT:DP:MIN_DP 0/0:30:0 0/0:0:0
2 20 . C T,<NON_REF> . . . GT:DP 0/1:30 1/1:0
2 21 . G <*> . . CIEND=5;END=29 GT:MIN_DP 0/0:0 0/0:9
2 30 . GA <NON_REF> . . . GT 0/0 ./.
2 40 . T . . . END=49 GT 0/0 0/0
2 50 . T . . . . GT 0/0 0/0
2 60 . T <DEL> . . END=99 GT 0/1 0/0
""".replace(" ", "\t")
EXPECTED_ENDS = [19, 0, 0, 29, 31, 49, 0, 0]


@pytest.fixture
def gvcf(tmp_path):
    path = tmp_path / "a.g.vcf"
    path.write_text(GVCF)
    return path


@pytest.mark.parametrize("convert", [lambda path: path, convert_to_bcf], ids=["vcf", "bcf"])
def test_reference_blocks_have_an_end_and_are_missing_without_reads(gvcf, convert):
    file = open_files(convert(gvcf))
    assert file.variants["end"].tolist() == EXPECTED_ENDS
    assert_genotypes_equal(file, np.array([[0, NAN], [1, 2], [0, 0], [NAN, 0], [0, NAN], [0, 0], [0, 0], [1, 0]]))


def test_reference_blocks_are_read_from_a_pvar(gvcf, program):
    run_plink2(program, "--vcf", gvcf, "--make-pgen", "--out", gvcf.with_name("b"))
    assert open_files(gvcf.with_name("b.pgen")).variants["end"].tolist() == EXPECTED_ENDS


def test_reference_blocks_are_preserved_by_concatenation_and_conversion(gvcf, tmp_path):
    other = tmp_path / "other.vcf.gz"
    other.write_bytes(compress_bgzf(format_calls_as_vcf(np.ones((1, 2))).replace(b"s0\ts1", b"a\tb")))
    assert "end" not in open_files(other).variants
    ooc.convert([gvcf, other], out=tmp_path / "store.zarr", threads=1)
    ends = ooc.open(tmp_path / "store.zarr").variants["end"]
    assert ends.dtype == np.int64 and ends.tolist() == [0, *EXPECTED_ENDS]
