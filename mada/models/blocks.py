"""Groups a backbone's parameters by block, for layer-wise learning rates and ``model.trained_blocks``."""

from torch import nn

from mada.models.spec import ModelError


def group_parameters_by_block(backbone: nn.Module) -> list[list[nn.Parameter]]:
    """Return the parameters of the stem, followed by those of each block.

    A block is a member, with parameters, of the backbone's ``Sequential`` and ``ModuleList`` children: a
    ResNet's residual block, a transformer's layer or a ConvNeXt's stage. A parameter outside every block
    belongs to the group that is registered before it, so a final normalization belongs to the last block.
    """
    block_indices = {
        parameter: index
        for index, block in enumerate(_find_blocks(backbone), 1)
        for parameter in block.parameters()
    }
    groups: list[list[nn.Parameter]] = [[] for _ in range(1 + max(block_indices.values(), default=0))]
    index = 0
    for parameter in backbone.parameters():
        index = block_indices.get(parameter, index)
        groups[index].append(parameter)
    return groups


def freeze_leading_blocks(backbone: nn.Module, trained_block_count: int) -> None:
    """Disable the gradients of the stem, and of all blocks but the last ``trained_block_count``."""
    stem, *blocks = group_parameters_by_block(backbone)
    if not blocks:
        raise ModelError(
            f"model.trained_blocks={trained_block_count}: the backbone has no sequence of blocks. "
            "Set model.trained_blocks=null to train the whole backbone."
        )
    for group in [stem, *blocks[:-trained_block_count]]:
        for parameter in group:
            parameter.requires_grad_(False)


def _find_blocks(module: nn.Module) -> list[nn.Module]:
    """Search ``module``, and then any child that holds all of its parameters, as a wrapper's child does."""
    children = [child for child in module.children() if list(child.parameters())]
    if len(children) == 1 and (blocks := _find_blocks(children[0])):
        return blocks
    sequences = [child for child in children if isinstance(child, nn.Sequential | nn.ModuleList)]
    return [block for sequence in sequences for block in sequence if list(block.parameters())]
