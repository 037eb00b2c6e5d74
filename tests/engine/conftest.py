import pytest
from support.engines import DFLASH2, write_cousin, write_plain_dflash


@pytest.fixture(scope="session")
def draft_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafters")
    return {
        None: None,
        "dflash2": DFLASH2,
        "dflash": write_plain_dflash(DFLASH2, folder / "dflash.gguf"),
        "cousin": write_cousin(folder / "cousin.gguf"),
    }
