import pytest


@pytest.fixture(params=["tiny_k3", "tiny_granite"])
def folder(request):
    return request.getfixturevalue(request.param)
