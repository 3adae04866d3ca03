// Plays a fragmented MP4 as it arrives, and keeps up with its newest frame.

import { chunks, send } from "../api.js";

const Source = window.MediaSource ?? window.ManagedMediaSource; // An iPhone has only the second.
const MAX_LAG_S = 2;
const KEPT_S = 30;
const TIMEOUT_MS = 15000;
const MAX_HEADER_BYTES = 1 << 16;

export class Unplayable extends Error {}

const next = (target, type) => new Promise((done) => target.addEventListener(type, done, { once: true }));

// Returns when the feed ends, times out, or is no longer wanted.
export async function playFeed(video, url, isWanted) {
  if (!Source) throw new Unplayable("This browser has no media sources");
  const [source, stop] = [new Source(), new AbortController()];
  let receivedAt = Date.now();
  const watchdog = setInterval(() => (isWanted() && Date.now() - receivedAt < TIMEOUT_MS) || stop.abort(), 500);
  video.src = URL.createObjectURL(source);
  try {
    await Promise.race([next(source, "sourceopen"), next(stop.signal, "abort")]);
    let [buffer, head] = [null, new Uint8Array()];
    for await (const chunk of chunks(await send("GET", url, undefined, stop.signal))) {
      receivedAt = Date.now();
      if (buffer) await append(video, buffer, chunk);
      else if ((buffer = open(source, (head = joined(head, chunk))))) await append(video, buffer, head);
    }
  } catch (error) {
    if (video.error) throw new Unplayable(video.error.message);
    if (!stop.signal.aborted) throw error;
  } finally {
    clearInterval(watchdog);
    stop.abort();
    URL.revokeObjectURL(video.src);
  }
}

function joined(first, second) {
  const both = new Uint8Array(first.length + second.length);
  both.set(first);
  both.set(second, first.length);
  return both;
}

function open(source, head) {
  const codec = codecOf(head.subarray(0, MAX_HEADER_BYTES));
  if (!codec && head.length < MAX_HEADER_BYTES) return null;
  const type = `video/mp4; codecs="${codec}"`;
  if (!Source.isTypeSupported(type)) throw new Unplayable(`This browser cannot play ${codec}`);
  return source.addSourceBuffer(type);
}

// Returns the codec string, from the decoder configuration record of ISO 14496-15.
function codecOf(bytes) {
  const text = Array.from(bytes, (byte) => String.fromCharCode(byte)).join("");
  const found = /(?:avcC|hvcC)[^]{13}/.exec(text);
  if (!found) return null;
  const record = bytes.subarray(found.index + 4);
  if (found[0].startsWith("hvcC")) return `hvc1.${record[1] & 31}.6.L${record[12]}.B0`;
  return `avc1.${Array.from(record.subarray(1, 4), (byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}

async function append(video, buffer, bytes) {
  buffer.appendBuffer(bytes);
  await next(buffer, "updateend");
  const ranges = buffer.buffered;
  if (!ranges.length) return;
  const [start, end] = [ranges.start(ranges.length - 1), ranges.end(ranges.length - 1)];
  if (video.currentTime < start || end - video.currentTime > MAX_LAG_S) {
    video.currentTime = Math.max(start, end - MAX_LAG_S / 4);
  }
  // A phone that is saving power refuses, and would then show one frame for ever.
  if (video.paused) video.play().catch(() => (video.dataset.refused = "true"));
  if (video.dataset.refused) throw new Unplayable("This browser will not start a video by itself");
  if (end - ranges.start(0) > 2 * KEPT_S) {
    buffer.remove(0, end - KEPT_S);
    await next(buffer, "updateend");
  }
}
