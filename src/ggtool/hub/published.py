"""The models that have short names, and their makers' files. The figures are from public manifests."""

from dataclasses import dataclass

from ggtool.hub.client import Blob

_ENCODER = Blob("6807ede61d570bb86ba34b756a0fa109edc33668604de867c6ea6d8f1d631903", 629_246_976)  # both models'


@dataclass(frozen=True)
class Published:
    repository: str
    commit: str
    file: str  # that the short name stands for
    blob: Blob
    other_blobs: tuple[Blob, ...]  # the same weights in other packings, or without the head
    encoder_file: str

    @property
    def source(self) -> str:
        return f"hf:{self.repository}/{self.file}@{self.commit}"

    @property
    def blobs(self) -> dict[str, Blob]:
        return {self.file: self.blob, self.encoder_file: _ENCODER}


PUBLISHED = {
    "bonsai-2.5": Published(
        "prism-ml/Ternary-Bonsai-2.5-27B-GGUF",
        "28a7093cc25bc151cc2b284c5570f12ce343fdcf",
        "Ternary-Bonsai-2.5-27B-PTQ1_0-mtp.gguf",
        Blob("e0fc5f3d47b9c926d52677d303b19df356a2376614b3e1cb9973865fc04ca431", 6_232_818_944),
        (
            Blob("929560ec9d37cf3cadd4b00cc87b51c570082a628dd830b4692dc0b2ed18dbbe", 5_993_834_848),  # PTQ1_0
            Blob("103a11c94324029d8bae3f8152f30bba414730064cfb77438f8589db72e1aa85", 7_253_354_848),  # PQ2_0
            Blob("ededc9fc0a8a6a8dd30914d107b2d2ce7674d789f1d05a1a481f240609aa6c23", 7_492_338_944),  # PQ2_0-mtp
            Blob("84496171ca79d4d33fb45612a2afd8303ec494baf916281023b7dc9cb3b3b9fa", 7_673_194_848),  # Q2_0
            Blob("b0f83de8481c3200c529aef5fb495dbfedf2a4a3f017f7a3ea0a69c67be1d306", 7_912_178_944),  # Q2_0-mtp
        ),
        "Ternary-Bonsai-2.5-27B-mmproj-Q8_0.gguf",
    ),
    "bonsai-2": Published(
        "prism-ml/Ternary-Bonsai-2-27B-gguf",
        "b072e1d3b35a0a630cece372c2127528e0994386",
        "Ternary-Bonsai-2-27B-PTQ1_0.gguf",
        Blob("53107f530aa52eb00912263ab1ee29bd199261c87cd7b4ad4ca1318c1fe33ee3", 5_946_648_928),
        (
            Blob("3907dc1658db1f78a9826bf8d5bcb8dc65db0d466388937af57f2294fae62ec1", 7_206_168_928),  # PQ2_0
            Blob("4f99aed01b8a877e153f9aa6569a4440fe17c59701cc0953e36d7f460549e70e", 7_626_008_928),  # Q2_0
        ),
        "Ternary-Bonsai-2-27B-mmproj-Q8_0.gguf",
    ),
}

# The 27B recipes' head, which others trained for Bonsai 2. Bonsai 2.5 has its makers' own.
BONSAI_2_HEAD = "hf:ProCreations/Ternary-Bonsai-2-27B-MTP/Ternary-Bonsai-2-27B-PQ2_0-MTP-Q8_0.gguf"
