"""Where the released names of `crosscard.integrations` are today. This package's docstring describes the tables."""

_VLLM, _SERVING = "crosscard.integrations.vllm", "crosscard.serving"

MODULES: dict[str, str] = {
    f"{_VLLM}.after_import": "crosscard.integrations.patching",
    f"{_VLLM}.calls": f"{_SERVING}.calls",
    f"{_VLLM}.drain": f"{_VLLM}.patches.drain",
    f"{_VLLM}.endpoint": f"{_VLLM}.worker",
    f"{_VLLM}.gate": f"{_VLLM}.patches.resume_guard",
    f"{_VLLM}.offset": f"{_VLLM}.patches.device_offset",
    f"{_VLLM}.proof": f"{_SERVING}.proof",
    f"{_VLLM}.rpc_guard": f"{_VLLM}.patches.rpc_guard",
    f"{_VLLM}.trace": f"{_SERVING}.trace",
    f"{_VLLM}.worker_mask": f"{_VLLM}.patches.worker_mask",
}

NAMES: dict[str, dict[str, str]] = {
    "crosscard.integrations.ray": {"Endpoint": "crosscard.integrations.ray:Rendezvous"},
    "crosscard.integrations.trl.client": {"Link": "crosscard.integrations.trl.client:ServerConnection"},
    f"{_VLLM}.calls": {"alongside": f"{_SERVING}.calls:run_with_requests"},
    f"{_VLLM}.client": {"logger": f"{_SERVING}.client:logger"},
    f"{_VLLM}.control": {
        "Connect": f"{_SERVING}.control:Connect",
        "MAX_TIMEOUT": f"{_SERVING}.control:MAX_TIMEOUT",
        "default_address": f"{_SERVING}.addresses:default_address",
    },
    f"{_VLLM}.endpoint": {"Endpoint": f"{_VLLM}.worker:VLLMReceiver"},
    f"{_VLLM}.server": {"Server": f"{_VLLM}.server:VLLMControl", "server_urls": f"{_SERVING}.addresses:server_urls"},
    f"{_VLLM}.target": {"Loader": f"{_SERVING}.target:Loader", "ModelTarget": f"{_VLLM}.target:VLLMTarget"},
    "crosscard.placement.endpoint": {"Endpoint": "crosscard.placement.endpoint:HttpEndpoint"},
}

MEMBERS: dict[str, dict[str, str]] = {f"{_VLLM}.engine:CrosscardEngine": {"endpoint": "receiver"}}
