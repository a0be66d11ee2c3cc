import pytest

from trainer import errors
from trainer.system import extras


def test_a_missing_extra_says_how_to_install_it_from_a_checkout_or_a_wheel():
  with pytest.raises(errors.InputError, match=r"(?s)absent_package.*install '\.\[plot\]'.*wheel"):
    extras.need("absent_package.figure", "plot")
