"""The functions of `torch.utils._pytree` for lists, tuples and dicts only. torch's would double the dispatch time."""


def tree_leaves(tree):
    if type(tree) is dict:
        tree = list(tree.values())
    if type(tree) in (list, tuple):
        return [leaf for child in tree for leaf in tree_leaves(child)]
    return [tree]


def tree_map(function, tree):
    if type(tree) is dict:
        return {key: tree_map(function, child) for key, child in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)([tree_map(function, child) for child in tree])
    return function(tree)


def tree_map_only(leaf_type, function, tree):
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, leaf_type) else leaf, tree)
