import pytest

from ooc.errors import InputError
from ooc.formats.genotypes.plink_metadata import read_samples, read_variants


def write_table(tmp_path, text):
    (tmp_path / "table").write_text(text)
    return str(tmp_path / "table")


@pytest.mark.parametrize(
    "text",
    [
        "#batch 2\n#FID IID SEX\nf a 1\nf b 2\n",
        "##source\n# one two three four five\n#\n#IID SEX\na 1\nb 2\n",
        "#genotyped on 12 May by us\nf a 0 0 1 -9\nf b 0 0 2 -9\n",
        "#1 a 0 0 1 -9\n#2 b 0 0 2 -9\n",
        "#IID is the tube's barcode\n#FID IID SEX\nf a 1\nf b 2\n",
        "#samples of genotyping batch 2 only\n#FID IID SEX\nf a 1\nf b 2\n",
    ],
)
def test_read_samples_skips_comments_but_no_sample(tmp_path, text):
    assert read_samples(write_table(tmp_path, text))[["IID", "sex"]].to_numpy().tolist() == [["a", 1], ["b", 2]]


@pytest.mark.parametrize("rows", ["#CHROM POS ID REF ALT\n1 5 v A C\n", "1 v 0 5 C A\n"])
def test_read_variants_skips_comments(tmp_path, rows):
    variants, _ = read_variants(write_table(tmp_path, f"##source\n#lifted over\n{rows}"))
    assert variants.to_numpy().tolist() == [["1", 5, "v", "A", "C"]]


def test_read_samples_names_replicates_by_sid(tmp_path):
    text = "#FID IID SID\nf a blood\nf a saliva\nf b blood\ng a blood\n"
    assert read_samples(write_table(tmp_path, text))["IID"].tolist() == ["a_blood", "a_saliva", "b", "a"]
    with pytest.raises(InputError, match="samples 1 and 5 are both named"):
        read_samples(write_table(tmp_path, text + "f a blood\n"))
