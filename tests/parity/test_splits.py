"""The hub's conventions for splits, against the library that defines them."""

from pathlib import Path

import pytest
from datasets import data_files

from moe_jax.data.files.splits import KEYWORDS
from tests.datasets.common import LAYOUTS, lay_out


def test_the_keywords_are_those_of_datasets():
    theirs = {str(split): words for split, words in data_files.SPLIT_KEYWORDS.items()}
    assert {split: words.split("|") for split, words in KEYWORDS.items()} == theirs


@pytest.mark.parametrize("layout", LAYOUTS)
def test_datasets_gives_the_splits_that_the_tests_expect(layout, tmp_path):
    folder = str(lay_out(tmp_path, layout))
    splits = data_files.DataFilesDict.from_patterns(data_files.get_data_patterns(folder), folder)
    assert {name: split for name, split in layout.items() if split} == {
        Path(file).relative_to(folder).as_posix(): str(split)
        for split, files in splits.items()
        for file in files
        if split != "test"
    }
