"""Puts samples into an MP4, with timestamps that its muxer always accepts."""

from collections import deque
from fractions import Fraction

from av.container import OutputContainer

from camera.recording.coding import audio
from camera.recording.coding.samples import TICKS_PER_S, Sample, Sound, packet_of

_VIDEO_TICK, _AUDIO_TICK = Fraction(1, TICKS_PER_S), Fraction(1, audio.RATE)
_MAX_WAITING_SOUNDS = 512


class Tracks:
    """The video track, and perhaps the audio track, of a file whose time zero is when `first` is shown."""

    def __init__(self, output: OutputContainer, first: Sample, *, has_audio: bool) -> None:
        self._output = output
        self._origin_s = first.timing.at_s
        self._video = output.add_stream_from_template(first.format.template, opaque=True)
        self._video.time_base = _VIDEO_TICK
        if first.format.pixel_aspect != 1:  # The copied video may not say so itself.
            aspect = Fraction(first.format.pixel_aspect).limit_denominator(1000)
            self._video.codec_context.sample_aspect_ratio = aspect
        if first.format.codec == "hevc":
            self._video.codec_context.codec_tag = "hvc1"  # Apple's players refuse the default, hev1.
        self._audio = output.add_stream("aac", audio.RATE, layout=audio.LAYOUT) if has_audio else None
        self._sounds: deque[Sound] = deque(maxlen=_MAX_WAITING_SOUNDS)
        self._last_dts: int | None = None
        self._audio_end = 0

    def add_video(self, sample: Sample, duration_s: float, shift_s: float = 0.0) -> None:
        """The duration counts only if no sample follows. The sample is put `shift_s` before its time."""
        origin_s = self._origin_s + shift_s
        dts = round((sample.timing.decode_s - origin_s) * TICKS_PER_S)
        dts = self._last_dts = dts if self._last_dts is None else max(dts, self._last_dts + 1)
        packet = packet_of(sample.data)
        packet.dts, packet.pts = dts, max(dts, round((sample.timing.at_s - origin_s) * TICKS_PER_S))
        packet.duration = max(1, round(duration_s * TICKS_PER_S))
        packet.is_keyframe, packet.stream, packet.time_base = sample.is_keyframe, self._video, _VIDEO_TICK
        self._output.mux_one(packet)
        self.write_sounds_before(sample.timing.decode_s - shift_s)

    def add_sound(self, sound: Sound) -> None:
        """It waits for the video to pass it, or it could end a fragment on a guessed duration."""
        if self._audio is not None:
            self._sounds.append(sound)

    def write_sounds_before(self, until_s: float) -> None:
        while self._audio is not None and self._sounds and self._sounds[0].at_s < until_s:
            sound = self._sounds.popleft()
            ticks = round((sound.at_s - self._origin_s) * audio.RATE)
            if ticks < self._audio_end - audio.FRAME_SAMPLES:
                continue
            packet = packet_of(sound.data)
            packet.pts = packet.dts = ticks = max(ticks, self._audio_end)
            packet.duration, self._audio_end = audio.FRAME_SAMPLES, ticks + audio.FRAME_SAMPLES
            packet.is_keyframe, packet.stream, packet.time_base = True, self._audio, _AUDIO_TICK
            self._output.mux_one(packet)
