"""h2's connection, changed where a peer could make it slow or large, or it would cut a stream."""

import re
from typing import Any

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.settings import SettingCodes
from hpack import Decoder, Encoder

CLOSED_STREAMS_KEPT = 1024
MAX_TABLE_BYTES = 4096

_KNOWN_SETTINGS = frozenset(map(int, SettingCodes))
_THREE_SIZE_UPDATES = re.compile(rb"(?:[\x20-\x3e]|\x3f[\x80-\xff]*+[\x00-\x7f]){3}")


class _Encoder(Encoder):
    def encode(self, headers: Any, huffman: bool = True) -> bytes:
        """hpack's Huffman coding takes time in proportion to the square of a value's length."""
        return super().encode(headers, huffman=False)


class _Decoder(Decoder):
    def decode(self, data: bytes, raw: bool = False) -> Any:
        if _THREE_SIZE_UPDATES.match(data):  # two are all that an encoder can need
            raise ValueError
        return super().decode(data, raw)


class BoundedConnection(H2Connection):
    MAX_CLOSED_STREAMS = CLOSED_STREAMS_KEPT

    def __init__(self, config: H2Configuration) -> None:
        super().__init__(config)
        self.encoder, self.decoder = _Encoder(), _Decoder(self.decoder.max_header_list_size)

    def _receive_settings_frame(self, frame: Any) -> tuple[list[Any], list[events.Event]]:
        """h2 would remember every unknown setting, and keep a table of any size for the peer."""
        settings = {code: v for code, v in frame.settings.items() if code in _KNOWN_SETTINGS}
        if settings.get(SettingCodes.HEADER_TABLE_SIZE, 0) > MAX_TABLE_BYTES:
            settings[SettingCodes.HEADER_TABLE_SIZE] = MAX_TABLE_BYTES
        frame.settings = settings
        return super()._receive_settings_frame(frame)

    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[events.Event]]:
        """h2 would refuse every later frame, though the streams that this spares must go on."""
        event = events.ConnectionTerminated()
        event.last_stream_id = frame.last_stream_id
        return [], [event]
