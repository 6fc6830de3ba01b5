"""A chain in memory, for the seam `substrate=` of Bittensor's SDK. It checks no signature."""

import copy

import bittensor as bt

NETUID = 7


class SubstituteChain:
    """One subnet, with the rules that the SDK's source gives for commitments and weights."""

    def __init__(self):
        self.token_symbols, self.block, self.down = {}, 1000, False
        self.uids, self.commitments, self.updates, self.calls, self.weights = {}, {}, [], [], {}
        self.settings = {"WeightsSetRateLimit": 150, "WeightsVersionKey": 3}
        self.space = 3100

    def register(self, hotkey, uid=None):
        """With `uid`, in the place of the hotkey that had it."""
        if uid is None:
            uid = len(self.updates)
            self.updates.append(0)
        self.uids = {other: n for other, n in self.uids.items() if n != uid} | {hotkey: uid}

    def put(self, hotkey, fields):
        self.commitments[hotkey] = {"block": self.block, "info": {"fields": copy.deepcopy(fields)}}

    async def connect(self):
        pass

    close = connect

    async def block_number(self):
        if self.down:
            raise bt.RpcConnectionError("no answer")
        return self.block

    finalized_block_number = block_number

    async def block_hash(self, block=None):
        return f"0x{self.block:064x}"

    async def block_time(self):
        return 12.0

    async def query_map(self, module, name, params=None, block_hash=None):
        found = {"Uids": self.uids, "CommitmentOf": self.commitments}.get(name, {})
        return list(found.items()) if params == [NETUID] else []

    async def query(self, module, name, params=None, block_hash=None):
        if name in ("Uids", "CommitmentOf"):
            return dict(await self.query_map(module, name, params[:1])).get(params[1])
        return self.updates if name == "LastUpdate" else self.settings.get(name)

    async def compose(self, call):
        return call

    async def estimate_fee(self, call, keypair):
        return bt.rao(0)

    async def submit(self, call, keypair, **options):
        (_, function, params), hotkey = call, keypair.ss58_address
        self.calls.append(function)
        refusal = getattr(self, f"_{function}")(hotkey, **params)
        return bt.ExtrinsicResult(not refusal, error=refusal and bt.ChainError(refusal, refusal))

    def _set_commitment(self, hotkey, netuid, info):
        [[(kind, data)]] = (field.items() for field in info["fields"])
        assert (kind, True) in ((f"Raw{len(data)}", len(data) <= 128), ("BigRaw", len(data) <= 512))
        if len(data) > self.space:
            return "SpaceLimitExceeded"
        return self.put(hotkey, [{kind: f"0x{data.hex()}"}])

    def _set_mechanism_weights(self, hotkey, netuid, mecid, dests, weights, version_key):
        last = self.updates[self.uids[hotkey]]
        if last and self.block - last < self.settings["WeightsSetRateLimit"]:
            return "SettingWeightsTooFast"
        if version_key < self.settings["WeightsVersionKey"]:
            return "IncorrectWeightVersionKey"
        self.updates[self.uids[hotkey]] = self.block
        self.weights = dict(zip(dests, weights, strict=True))
        return None
