"""Where the released names of `crosscard.sync` are today. This package's docstring describes the tables."""

MODULES: dict[str, str] = {
    "crosscard.sync.address": "crosscard.sync.control.address",
    "crosscard.sync.audit": "crosscard.sync.sender.audit",
    "crosscard.sync.channel": "crosscard.sync.control.channel",
    "crosscard.sync.checksum": "crosscard.sync.format.checksum",
    "crosscard.sync.codec.assembler": "crosscard.sync.receiver.assembler",
    "crosscard.sync.codec.base": "crosscard.sync.codec.interface",
    "crosscard.sync.codec.card_totals": "crosscard.sync.codec.triton.totals",
    "crosscard.sync.codec.finder": "crosscard.sync.codec.cpu.finder",
    "crosscard.sync.codec.fused_encoder": "crosscard.sync.codec.triton.encoder",
    "crosscard.sync.codec.fused_writer": "crosscard.sync.codec.triton.writer",
    "crosscard.sync.codec.host_encoder": "crosscard.sync.codec.cpu.costs",
    "crosscard.sync.codec.kernels": "crosscard.sync.codec.triton.kernels",
    "crosscard.sync.codec.staging": "crosscard.sync.codec.tensor_bytes",
    "crosscard.sync.codec.summer": "crosscard.sync.codec.cpu.summer",
    "crosscard.sync.codec.torch_encoder": "crosscard.sync.codec.cpu.encoder",
    "crosscard.sync.codec.torch_writer": "crosscard.sync.codec.cpu.writer",
    "crosscard.sync.codec.trial": "crosscard.sync.codec.triton.trial",
    "crosscard.sync.dialer": "crosscard.sync.control.dialer",
    "crosscard.sync.endpoint": "crosscard.sync.side",
    "crosscard.sync.frames": "crosscard.sync.format.frames",
    "crosscard.sync.held": "crosscard.sync.receiver.held",
    "crosscard.sync.image": "crosscard.sync.format.image",
    "crosscard.sync.inlet": "crosscard.sync.receiver.inlet",
    "crosscard.sync.listener": "crosscard.sync.control.listener",
    "crosscard.sync.manifest": "crosscard.sync.format.manifest",
    "crosscard.sync.messages": "crosscard.sync.control.messages",
    "crosscard.sync.outlet": "crosscard.sync.sender.outlet",
    "crosscard.sync.packing": "crosscard.sync.format.packing",
    "crosscard.sync.peers": "crosscard.sync.sender.peers",
    "crosscard.sync.publisher": "crosscard.sync.sender.publisher",
    "crosscard.sync.region": "crosscard.sync.format.region",
    "crosscard.sync.route": "crosscard.sync.format.route",
    "crosscard.sync.sharded": "crosscard.sync.sender.sharded",
    "crosscard.sync.snapshot": "crosscard.sync.sender.snapshot",
    "crosscard.sync.source": "crosscard.sync.sender.source",
    "crosscard.sync.subscriber": "crosscard.sync.receiver.subscriber",
    "crosscard.sync.target": "crosscard.sync.receiver.target",
    "crosscard.sync.transports": "crosscard.sync.transport",
    "crosscard.sync.transports.bridge": "crosscard.sync.transport.bridge",
    "crosscard.sync.transports.choice": "crosscard.sync.transport.choice",
    "crosscard.sync.transports.collective": "crosscard.sync.transport.group",
    "crosscard.sync.transports.pinning": "crosscard.sync.transport.pinning",
    "crosscard.sync.transports.ring": "crosscard.sync.transport.ring",
    "crosscard.sync.waiting": "crosscard.sync.control.waiting",
}

NAMES: dict[str, dict[str, str]] = {
    "crosscard.sync.device": {"Mark": "crosscard.sync.device:Event"},
    "crosscard.sync.endpoint": {"Endpoint": "crosscard.sync.side:Side"},
    "crosscard.sync.messages": {
        "Admit": "crosscard._released.messages:Admit",
        "Hello": "crosscard._released.messages:Hello",
        "Seat": "crosscard.sync.control.messages:Location",
        "Transport": "crosscard.sync.control.messages:TransportName",
    },
    "crosscard.sync.outlet": {"Peer": "crosscard.sync.sender.peer:Peer"},
    "crosscard.sync.peers": {"replica_of": "crosscard.sync.sender.peer:replica_of"},
    "crosscard.sync.sharded": {
        "is_sharded": "crosscard.sync.weights:is_sharded",
        "announce": "crosscard.sync.sender.sharded:broadcast_outcome",
        "follow": "crosscard.sync.sender.sharded:receive_outcome",
        "is_follower": "crosscard.sync.sender.sharded:is_other_rank",
    },
    "crosscard.sync.snapshot": {"Snapshot": "crosscard.sync.sender.snapshot:SnapshotPolicy"},
    "crosscard.sync.source": {
        "Held": "crosscard.sync.weights:Held",
        "Survey": "crosscard.sync.weights:Survey",
        "device_of": "crosscard.sync.weights:device_of",
        "manifest_of": "crosscard.sync.weights:manifest_of",
        "tensors_of": "crosscard.sync.weights:tensors_of",
    },
}

MEMBERS: dict[str, dict[str, str]] = {
    "crosscard.sync.control.channel:Channel": {"farewell": "close_reason"},
    "crosscard.sync.control.messages:Admit": {"door": "local_socket"},
    "crosscard.sync.control.messages:Hello": {"seat": "location"},
    "crosscard.sync.device:Device": {
        "beside": "side_stream",
        "follow": "wait_event",
        "mark": "record_event",
        "seat": "location",
    },
    "crosscard.sync.sender.peers:Peers": {"holdup": "late_receiver_error"},
    "crosscard.sync.sender.source:Source": {"follows": "only_gathers"},
}

_MARK = {"mark": "event"}

KEYWORDS: dict[str, dict[str, dict[str, str]]] = {
    "crosscard.sync.codec.base": {"Sink.wait": _MARK},
    "crosscard.sync.codec.recorder": {"Recorder.wait": _MARK},
    "crosscard.sync.device": {"Device.follow": _MARK, "reached": _MARK},
    "crosscard.sync.inlet": {"Inlet.wait": _MARK},
    "crosscard.sync.outlet": {"Outlet.wait": _MARK},
}

ADAPTERS: dict[str, str] = {
    "crosscard.sync.codec.base": "crosscard._released.sync_adapters:restore_job",
    "crosscard.sync.outlet": "crosscard._released.sync_adapters:restore_peer",
    "crosscard.sync.publisher": "crosscard._released.sync_adapters:restore_publish",
}
