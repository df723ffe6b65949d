// The few fields of ttrpc and NRI that the plugin reads or writes. A container's arguments and environment may
// hold secrets. They are not described, so they are never decoded.
import protobuf from "protobufjs";

const { root } = protobuf.parse(`
  syntax = "proto3";
  message Request { string service = 1; string method = 2; bytes payload = 3; int64 timeout_nano = 4; }
  message Response { Status status = 1; bytes payload = 2; }
  message Status { int32 code = 1; string message = 2; }

  message Register { string name = 1; string index = 2; }
  message Configure { string runtime = 2; string version = 3; }
  message Configured { int32 events = 2; }
  message Synchronize { repeated bytes pods = 1; repeated bytes containers = 2; bool more = 3; }
  message Synchronized { bool more = 2; }
  message StateChange { int32 event = 1; bytes pod = 2; }
  message PodCall { bytes pod = 1; bytes container = 2; }
  message Sandbox { string id = 1; string name = 2; string uid = 3; string namespace = 4; repeated bytes annotations = 6; }
  message Pair { string key = 1; string value = 2; }
  message Container { string sandbox_id = 2; string name = 3; int32 state = 4; repeated Mount mounts = 9; User user = 21; }
  message Mount { string destination = 1; string source = 3; }
  message User { uint32 uid = 1; uint32 gid = 2; repeated uint32 additional_gids = 3; }
`);

export const podEvents = { RunPodSandbox: 1, StopPodSandbox: 2, RemovePodSandbox: 3 } as const;
export const createContainerEvent = 4;
const containerStopped = 4;
export const statusCodes = { ok: 0, unknown: 2, unimplemented: 12 } as const;

export interface Sandbox {
  id: string;
  name: string;
  uid: string;
  namespace: string;
  /** A static pod has no claims, and may be the API server itself. A sandbox with no UID is not kubelet's. */
  isFromApiServer: boolean;
}

export interface Container {
  sandboxId: string;
  name: string;
  hasStopped: boolean;
  /** The paths on the node that it mounts, less the runtime's own. Absent where they are too many to keep. */
  sources?: string[];
  /** Absent before NRI 0.11. */
  user?: { uid: number; groups: number[] };
}

export interface Messages {
  Request: { service: string; method: string; payload: Uint8Array; timeoutNano: number };
  Response: { status: { code: number; message: string } | null; payload: Uint8Array };
  Register: { name: string; index: string };
  Configure: { runtime: string; version: string };
  Configured: { events: number };
  Synchronize: { pods: Uint8Array[]; containers: Uint8Array[]; more: boolean };
  Synchronized: { more: boolean };
  StateChange: { event: number; pod: Uint8Array };
  PodCall: { pod: Uint8Array; container: Uint8Array };
  Sandbox: Omit<Sandbox, "isFromApiServer"> & { annotations: Uint8Array[] };
  Pair: { key: string; value: string };
  Container: Pick<Container, "sandboxId" | "name"> & {
    state: number;
    mounts: { destination: string; source: string }[];
    user: { uid: number; gid: number; additionalGids: number[] } | null;
  };
}

/** A field of two bytes can become an object of a hundred, so a message's size alone does not bound its cost. */
const mostReads = 500_000;

class BoundedReader extends protobuf.Reader {
  #reads = 0;

  override uint32(): number {
    if (++this.#reads > mostReads) throw new Error("it has too many fields");
    return super.uint32();
  }
}

/** Throws for bytes that are no such message. */
export function decode<Name extends keyof Messages>(name: Name, bytes: Uint8Array): Messages[Name] {
  const type = root.lookupType(name);
  try {
    const message = type.decode(new BoundedReader(bytes));
    return type.toObject(message, { defaults: true, longs: Number }) as Messages[Name];
  } catch (error) {
    throw new Error(`a message is no valid ${name} (${(error as Error).message})`);
  }
}

export const encode = <Name extends keyof Messages>(
  name: Name,
  message: Partial<Messages[Name]>,
): Uint8Array => root.lookupType(name).encode(message).finish();

// A pod's author can make a sandbox or a container very large. So each is decoded by itself, and little is kept.

const sourceAnnotation = "kubernetes.io/config.source";
const mostSourceCharacters = 16_384;
const mostGroups = 1024;

/** What the runtime mounts into every container. */
const runtimeMounts = new Set([
  "/etc/hostname",
  "/etc/resolv.conf",
  "/dev/shm",
  "/run/.containerenv",
  "/run/secrets",
]);

export function readSandbox(bytes: Uint8Array): Sandbox {
  const { annotations, ...names } = decode("Sandbox", bytes);
  const source = annotations
    .filter((pair) => Buffer.from(pair.subarray(0, 64)).includes(sourceAnnotation))
    .map((pair) => decode("Pair", pair))
    .find(({ key }) => key === sourceAnnotation);
  return { ...names, isFromApiServer: names.uid !== "" && (source?.value ?? "api") === "api" };
}

export function readContainer(bytes: Uint8Array): Container {
  const { sandboxId, name, state, mounts, user } = decode("Container", bytes);
  const sources = mounts
    .filter(({ source, destination }) => source.startsWith("/") && !runtimeMounts.has(destination))
    .map(({ source }) => source);
  return {
    sandboxId,
    name,
    hasStopped: state === containerStopped,
    sources: sources.join("").length <= mostSourceCharacters ? sources : undefined,
    user: user
      ? { uid: user.uid, groups: [user.gid, ...user.additionalGids.slice(0, mostGroups)] }
      : undefined,
  };
}
