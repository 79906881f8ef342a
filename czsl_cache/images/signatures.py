"""Perceptual signatures, and the search for resized or re-encoded copies among them."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

SIGNATURE_MIN_SIDE = 672
"""The `min_side` of a signature's image. It is that of a 224-pixel backbone, so that one decoding serves both."""
_THUMBNAIL_SIDE = 16
_LUMA_SIDE = 8
_CHROMA_SIDE = 4
SIGNATURE_LENGTH = _LUMA_SIDE**2 + 2 * _CHROMA_SIDE**2
_MEAN_INDICES = [0, _LUMA_SIDE**2, _LUMA_SIDE**2 + _CHROMA_SIDE**2]
_RGB_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])
_DCT_BASIS = np.cos(np.outer(np.arange(_LUMA_SIDE), np.arange(_THUMBNAIL_SIDE) + 0.5) * np.pi / _THUMBNAIL_SIDE)
_DCT_BASIS /= np.linalg.norm(_DCT_BASIS, axis=1, keepdims=True) * np.sqrt(_THUMBNAIL_SIDE)

_MIN_DISTANCE = 0.25
_MAX_DISTANCE = 3.0
_MAX_CHROMA_DISTANCE = 1.8
_DISTANCE_PER_CONTRAST = 0.1
"""The tolerance shrinks with the contrast, or all small or pale objects on white would match each other."""
_INDEX_DIMENSIONS = 12
_NEIGHBOUR_COUNT = 16
_QUERY_SIZE = 8192


def render_signature_pixels(image: Image.Image) -> bytes:
    """Return the RGB pixels from which `compute_signatures` computes an image's signature."""
    return image.resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BILINEAR).tobytes()


def compute_signatures(pixels: Sequence[bytes]) -> np.ndarray:
    """Return the low-frequency DCT coefficients of each image's luma and chroma, as float16.

    The Euclidean distance of two signatures is the RMS difference of the blurred images, in 8-bit levels.
    A binary hash would discard colour and magnitude, which are all that distinguish many catalogue photos.
    """
    thumbnails = np.frombuffer(b"".join(pixels), np.uint8).reshape(-1, _THUMBNAIL_SIDE**2, 3)
    channels = (_RGB_TO_YCBCR @ thumbnails.mT).reshape(-1, 3, _THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
    coefficients = _DCT_BASIS @ channels @ _DCT_BASIS.T
    luma = coefficients[:, 0].reshape(-1, _LUMA_SIDE**2)
    chroma = coefficients[:, 1:, :_CHROMA_SIDE, :_CHROMA_SIDE].reshape(-1, 2 * _CHROMA_SIDE**2)
    return np.hstack([luma, chroma]).astype(np.float16)


def label_components(node_count: int, edges: np.ndarray) -> np.ndarray:
    """Return the index of each node's connected component, given `edges` of shape [2, E]."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1]


def cluster_signatures(signatures: np.ndarray) -> np.ndarray:
    """Return a cluster index for each signature. Near-duplicates share an index.

    A k-d tree over the coefficients of highest variance gives a bounded number of candidates for each
    signature, and the full distance decides.
    """
    from scipy.spatial import KDTree

    if not len(signatures):
        return np.zeros(0, int)
    # Equal signatures would fill each other's candidate lists.
    distinct, inverse = np.unique(signatures.view(f"V{signatures[0].nbytes}").ravel(), return_inverse=True)
    points = distinct.view(signatures.dtype).reshape(len(distinct), -1).astype(np.float32)
    contrast = np.linalg.norm(np.delete(points, _MEAN_INDICES, axis=1), axis=1)
    tolerance = np.clip(_DISTANCE_PER_CONTRAST * contrast, _MIN_DISTANCE, _MAX_DISTANCE)

    indexed_dimensions = np.argsort(-points.var(axis=0))[:_INDEX_DIMENSIONS]
    tree = KDTree(points[:, indexed_dimensions], leafsize=32)
    edges = []
    for start in range(0, len(points), _QUERY_SIZE):
        queries = tree.indices[start : start + _QUERY_SIZE]  # In tree order, consecutive queries share leaves.
        _, neighbours = tree.query(tree.data[queries], _NEIGHBOUR_COUNT, distance_upper_bound=_MAX_DISTANCE, workers=-1)
        rows, columns = np.nonzero((neighbours < len(points)) & (neighbours != queries[:, None]))
        candidates = np.stack([queries[rows], neighbours[rows, columns]])

        differences = points[candidates[0]] - points[candidates[1]]
        chroma_differences = differences[:, _LUMA_SIDE**2 :]
        matches = np.linalg.norm(differences, axis=1) <= tolerance[candidates].min(axis=0)
        matches &= np.linalg.norm(chroma_differences, axis=1) <= _MAX_CHROMA_DISTANCE
        edges.append(candidates[:, matches])
    return label_components(len(points), np.hstack(edges))[inverse]
