// NRI's framing. One socket carries two ttrpc connections, each a byte stream of its own, so a ttrpc frame may
// span several of the outer ones. All numbers are big-endian.
//
//   outer frame   connection (4 bytes), length (4), a piece of that connection's stream
//   ttrpc frame   length (4), stream (4), type (1), flags (1), a Request or a Response

/** The runtime calls the plugin on the first, and the plugin calls the runtime on the second. */
export const connections = { plugin: 1, runtime: 2 } as const;
export const frameTypes = { request: 1, response: 2 } as const;

const outerHeaderBytes = 8;
const ttrpcHeaderBytes = 10;
/** ttrpc's own limit. A runtime splits its list of pods to stay below it. */
const maxMessageBytes = 4 << 20;

export interface Frame {
  connection: number;
  stream: number;
  type: number;
  body: Uint8Array;
}

export function encodeFrame({ connection, stream, type, body }: Frame): Buffer {
  const header = Buffer.alloc(outerHeaderBytes + ttrpcHeaderBytes);
  header.writeUInt32BE(connection, 0);
  header.writeUInt32BE(ttrpcHeaderBytes + body.length, 4);
  header.writeUInt32BE(body.length, 8);
  header.writeUInt32BE(stream, 12);
  header.writeUInt8(type, 16);
  return Buffer.concat([header, body]);
}

/** Cuts a byte stream into frames whose header gives the length of their body. */
class Splitter {
  #frame: Buffer;
  #filled = 0;
  #hasHeader = false;

  constructor(
    private readonly headerBytes: number,
    private readonly lengthAt: number,
    private readonly maxBodyBytes: number,
  ) {
    this.#frame = Buffer.alloc(headerBytes);
  }

  /** Gives each frame that `chunk` completes, with its header. */
  *push(chunk: Buffer): Generator<Buffer> {
    for (let at = 0; ; ) {
      const copied = chunk.copy(this.#frame, this.#filled, at);
      at += copied;
      this.#filled += copied;
      if (this.#filled < this.#frame.length) return;
      if (this.#hasHeader) {
        yield this.#frame;
        this.#frame = Buffer.alloc(this.headerBytes);
        this.#filled = 0;
      } else {
        const length = this.#frame.readUInt32BE(this.lengthAt);
        if (length > this.maxBodyBytes) {
          throw new Error(`a message of ${length} bytes exceeds the limit of ${maxMessageBytes >> 20} MiB`);
        }
        this.#frame = Buffer.concat([this.#frame], this.headerBytes + length);
      }
      this.#hasHeader = !this.#hasHeader;
    }
  }
}

export class FrameReader {
  readonly #outer = new Splitter(outerHeaderBytes, 4, ttrpcHeaderBytes + maxMessageBytes);
  readonly #inner = new Map<number, Splitter>(
    Object.values(connections).map((id) => [id, new Splitter(ttrpcHeaderBytes, 0, maxMessageBytes)]),
  );

  /** Throws for bytes that are no frames, after which the stream is of no more use. */
  *push(chunk: Buffer): Generator<Frame> {
    for (const outer of this.#outer.push(chunk)) {
      const connection = outer.readUInt32BE(0);
      const inner = this.#inner.get(connection);
      if (!inner) throw new Error(`a frame names the unknown connection ${connection}`);
      for (const frame of inner.push(outer.subarray(outerHeaderBytes))) {
        const body = frame.subarray(ttrpcHeaderBytes);
        yield { connection, stream: frame.readUInt32BE(4), type: frame.readUInt8(8), body };
      }
    }
  }
}
