"""What the reference pass knows of each kind of media: whether a model takes it, and its default inputs."""

from difftest.reference.media.audio import Audio
from difftest.reference.media.base import Modality
from difftest.reference.media.image import Images
from difftest.reference.media.video import Videos

MODALITIES: dict[str, Modality] = {modality.kind.name: modality for modality in (Images(), Audio(), Videos())}
