"""The troupe.v1 protocol, from the descriptors that were compiled when the package was built."""

from importlib.resources import files

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

ENVIRONMENT_SERVICE = "troupe.v1.Environment"
SCORER_SERVICE = "troupe.v1.Scorer"

# A pool of its own leaves the names free for any code that the user generates from the same files.
POOL = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString((files(__name__) / "descriptors.binpb").read_bytes()).file:
    POOL.AddSerializedFile(_file.SerializeToString())


def message_class(name: str) -> type[message.Message]:
    """The class of a message in troupe.v1."""
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"troupe.v1.{name}"))
