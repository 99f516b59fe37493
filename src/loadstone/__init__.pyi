# The public names. lazy-loader reads this file, and imports each name on first use.

from . import lightning as lightning
from ._errors import DamagedError as DamagedError
from ._errors import FormatError as FormatError
from ._errors import LimitError as LimitError
from ._errors import LoadstoneError as LoadstoneError
from ._errors import MismatchError as MismatchError
from ._errors import SourceError as SourceError
from ._inspecting.diff import diff as diff
from ._inspecting.diff.report import DiffReport as DiffReport
from ._inspecting.diff.report import GroupDiff as GroupDiff
from ._inspecting.diff.report import TensorDiff as TensorDiff
from ._inspecting.stats import stats as stats
from ._inspecting.stats.report import StatsReport as StatsReport
from ._inspecting.stats.report import TensorStats as TensorStats
from ._limits import Limits as Limits
from ._loading.fetch import fetch as fetch
from ._loading.load import load as load
from ._loading.merge import merge as merge
from ._loading.open import open as open
from ._loading.verify import VerifyReport as VerifyReport
from ._loading.verify import verify as verify
from ._models.checkpoint import Checkpoint as Checkpoint
from ._saving.convert import convert as convert
from ._saving.disk import create as create
from ._saving.disk import raw as raw
from ._saving.report import WriteReport as WriteReport
from ._saving.save import save as save
from ._tensors.combine import apply as apply
from ._tensors.combine import concatenate as concatenate
from ._tensors.combine import stack as stack
from ._tensors.tensor import Tensor as Tensor
from ._training.checkpointer import Checkpointer as Checkpointer
from ._training.restore import RestoreReport as RestoreReport
from ._training.restore import restore as restore
from ._training.state import state_dict as state_dict
from ._transforms.recipes.recipe import Recipe as Recipe
from ._transforms.recipes.rule import Rule as Rule
from ._trees.opaque import Opaque as Opaque

__version__: str
