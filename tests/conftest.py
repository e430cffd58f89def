import os

import pytest

os.environ["OMP_NUM_THREADS"] = "1"  # here and in every child: spinning threads would starve other tests

import torch

os.environ["TRANSOM_STORE"] = "none"  # no test may read or fill the user's own

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported


pytest_plugins = ["tests.services.shared"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests stay in one process, and whole stacks go first, so that quick tests fill the end."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))
    items.sort(key=lambda item: item.path.parent.name != "services")


@pytest.fixture(scope="session")
def device():
    """Where the Triton kernels run: a GPU if there is one, else the interpreter."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def mimo():
    from tests.seeded import small_mimo

    return small_mimo.build_model()


@pytest.fixture(scope="session")
def mimo_folder(mimo, tmp_path_factory):
    from tests.seeded import small_mimo

    return small_mimo.save(mimo, tmp_path_factory.mktemp("small-mimo"))


@pytest.fixture(scope="session")
def drafter():
    """The small MiMo with random draft layers."""
    from tests.seeded import drafting_mimo

    return drafting_mimo.build_model()


@pytest.fixture(scope="session")
def drafter_folder(drafter, tmp_path_factory):
    from tests.seeded import drafting_mimo

    return drafting_mimo.save(drafter, tmp_path_factory.mktemp("drafter"))


@pytest.fixture(scope="session")
def trained_folder(tmp_path_factory):
    """A MiMo whose drafts are mostly right, if its draft layers have their window."""
    from tests.seeded import drafting_mimo

    return drafting_mimo.save(drafting_mimo.train(), tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="session")
def agent_folder(tmp_path_factory):
    """MiMo's chat format, with untrained weights."""
    from tests.seeded import agent_mimo

    return agent_mimo.save(agent_mimo.build_model(), tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="session")
def smollm_folder():
    from transom.hub import fetch_model

    return fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
