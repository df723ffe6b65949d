import { parseRequest } from "../schema/request.ts";
import { type TrackRequest, trackRequestSchema, type UntrackResult, type Volume } from "../schema/volumes.ts";
import { callDaemon, pathForDaemon } from "./http.ts";

interface Options {
  signal?: AbortSignal;
}

/** Asks the daemon to track a volume. The daemon goes on if the call is aborted. */
export async function track(
  socket: string,
  request: TrackRequest,
  { signal }: Options = {},
): Promise<Volume> {
  const body = parseRequest(trackRequestSchema, request);
  const path = await pathForDaemon(body.path);
  return callDaemon(socket, "POST", "/v1/volumes", { body: { ...body, path }, samePath: path, signal });
}

export async function untrack(
  socket: string,
  given: string,
  { signal }: Options = {},
): Promise<UntrackResult> {
  const path = await pathForDaemon(parseRequest(trackRequestSchema, { path: given }).path);
  return callDaemon(socket, "DELETE", "/v1/volumes", { query: { path }, samePath: path, signal });
}

export async function listVolumes(socket: string, { signal }: Options = {}): Promise<Volume[]> {
  return (await callDaemon<{ volumes: Volume[] }>(socket, "GET", "/v1/volumes", { signal })).volumes;
}
