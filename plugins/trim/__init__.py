"""Where a padded tensor gets its true size back."""

from trtbuild.plugins.trim.trim import Trim

OPERATORS = (Trim,)
