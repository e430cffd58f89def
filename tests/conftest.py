import os

import pytest
import torch

os.environ["TRANSOM_STORE"] = "none"  # no test may read or fill the user's own

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported


@pytest.fixture(scope="session")
def device():
    """Where the Triton kernels run: a GPU if there is one, else the interpreter."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def mimo():
    from tests import small_mimo

    return small_mimo.build_model()


@pytest.fixture(scope="session")
def mimo_folder(mimo, tmp_path_factory):
    from tests import small_mimo

    return small_mimo.save(mimo, tmp_path_factory.mktemp("small-mimo"))


@pytest.fixture(scope="session")
def smollm_folder():
    from transom.models.source import fetch_model

    return fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
