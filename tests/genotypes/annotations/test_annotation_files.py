"""Annotation files, against values written out by hand."""

import gzip

import numpy as np
import pandas as pd
import pytest

from ooc.errors import InputError
from ooc.genotypes.annotations.reading import read_annotations
from ooc.options.commands import CvOptions
from ooc.options.declare import parse_options

VARIANTS = pd.DataFrame(
    {"chrom": list("1112X"), "pos": [100, 200, 300, 100, 50], "id": list("abcde"), "ref": "A", "alt": "G"}
)


def read_files(directory, texts):
    for name, text in texts.items():
        (directory / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    annotations = read_annotations([str(directory / name) for name in texts], VARIANTS)
    assert annotations.values.dtype == np.float32
    return dict(zip(annotations.names, annotations.values.T.tolist(), strict=True))


@pytest.mark.parametrize(
    "texts",
    [
        {"a.tsv": "id\tcoding\tscore\nd\t1\t4\nb\t0\t2\na\t1\tNA\nz\t1\t9\n"},
        {"a.csv": "chr,pos,coding,score\nchr2,100,TRUE,4\nchr1,200,FALSE,2\nchr1,100,TRUE,\n"},
        {"a.csv": "locus;coding;score\nd;1;4,0\nb;0;2,0\na;1;NA\n"},
        {"build.txt": "SNP CHR BP coding score\nd 2 7 1 4\nb 1 8 0 2\na 1 9 1 NA\nz 1 300 1 9\n"},
        {"alleles.txt": "CHR POS REF ALT coding score\n2 100 G A 1 4\n1 200 A T 1 7\n1 200 A G 0 2\n1 100 A G 1 NA\n"},
        {
            "x.1.annot.gz": "CHR BP SNP CM base coding score\n1 100 rs1 0.1 1 1 NA\n1 200 rs2 0.2 1 0 2\n"
            "1 300 rs6 0.2 1 0 NA\n23 50 rs5 0 1 0 NA\n",
            "x.2.annot.gz": "CHR BP SNP CM base coding score\n2 100 rs3 0.1 1 1 4\n",
            "x.3.annot.gz": "CHR BP SNP CM base coding score\n3 100 rs4 0.1 1 1 4\n",
        },
    ],
)
def test_read_annotations_aligns_tables_and_fills_unlisted_variants(tmp_path, texts):
    assert read_files(tmp_path, texts) == {"coding": [1, 0, 0, 1, 0], "score": [3, 2, 3, 4, 3]}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("exons.bed", "chr1\t100\t200\nchr2\t99\t100\n", {"exons": [0, 1, 0, 1, 0]}),
        ("exons.txt", "1 100 200\n2 99 100\n", {"exons": [0, 1, 0, 1, 0]}),
        ("exons.csv", "chrom,start,end\n1,100,200\n2,99,100\n", {"exons": [0, 1, 0, 1, 0]}),
        (
            "a.csv",
            "chrom,start,end,coding,score\n1,100,200,1,0.5\n2,99,100,0,2.5\n1,150,200,0,\n",
            {"a": [0, 1, 0, 1, 0], "coding": [0, 1, 0, 0, 0], "score": [1.5, 0.5, 1.5, 2.5, 1.5]},
        ),
        ("sites.csv", "Chr,Start,End\n1,200,200\n2,100,100\n", {"sites": [0, 1, 0, 1, 0]}),
        ("peaks.bed.gz", "track name=x\n#c\n1 0 999 p1\n1 5 10 p2\ntrack\n23 0 50 p3\n", {"peaks": [1, 1, 1, 0, 1]}),
        (
            "states.bed",
            "1\t0\t250\tweak enhancer\n1\t150\t350\tTSS\n2\t0\t5\tTSS\nX\t0\t60\tweak enhancer\n",
            {"weak enhancer": [1, 1, 0, 0, 1], "TSS": [0, 1, 1, 0, 0]},
        ),
        ("gerp.bedGraph", "1 0 250 2\n2 0 250 5\n", {"gerp": [2, 2, 3, 5, 3]}),
        ("hits.txt", "b\ne\n", {"hits": [0, 1, 0, 0, 1]}),
        ("vep.txt", "id kind\na stop\nb intron\n", {"kind=stop": [1, 0, 0, 0, 0], "kind=intron": [0, 1, 0, 0, 0]}),
    ],
)
def test_read_annotations_converts_regions_lists_and_categories(tmp_path, name, text, expected):
    assert read_files(tmp_path, {name: text}) == expected


def test_read_annotations_takes_ids_from_the_index_of_a_frame():
    annotations = read_annotations([pd.DataFrame({"coding": [1, 0]}, index=["c", "a"])], VARIANTS)
    assert annotations.values[:, 0].tolist() == [0, 0, 1, 0, 0]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.tsv", "chr pos x\n1 99 1\n1 199 0\n", "match only 0 of the 5 variants.*1:99.*a at 1:100.*genome build"),
        ("a.tsv", "id x\na 1\nb 0\nc one\n", "line 4: x = 'one'"),
        ("a.tsv", "c 1\nb 0\n", "needs a header"),
        ("a.bed", "NC_1 0 500\n", r"chromosomes \(NC_1\) are not those"),
        ("a.bed", "1 0 500\n1 9 5\n", "line 2: start = 9 and end = 5"),
        ("a.bed", "\x6c\x1b\x01", "PLINK genotype file"),
    ],
)
def test_read_annotations_names_the_cause_of_a_refusal(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read_files(tmp_path, {name: text})


def test_annotations_option_reaches_only_models_that_use_it():
    for model in ((), "gblup,mixture.adj"):
        options = parse_options(CvOptions, {"annotations": "a.bed,b.tsv", "model": model})
        assert options.settings == {"mixture": {"annotations": ("a.bed", "b.tsv")}}
    with pytest.raises(InputError, match="--annotations configures the models mixture and sumstats"):
        parse_options(CvOptions, {"annotations": "a.bed", "model": "gblup"})
