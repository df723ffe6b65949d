import { status } from "@grpc/grpc-js";
import type { ProxyConfig } from "../config/csi.ts";
import { nodeCapabilities, nodeMethods, readCapabilities, withCapabilities } from "./messages.ts";
import { type Answer, askDriver, type Call } from "./upstream.ts";

export async function addCapabilities(config: ProxyConfig, call: Call): Promise<Answer> {
  const answer = await askDriver(config.upstream, call);
  const present = answer.response && readCapabilities(answer.response);
  if (!answer.response || !present || present.includes(nodeCapabilities.mountGroup)) return answer;
  const added: number[] = [nodeCapabilities.mountGroup];
  if (config.track && !present.includes(nodeCapabilities.volumeStats))
    added.push(nodeCapabilities.volumeStats);
  return { ...answer, response: withCapabilities(answer.response, added) };
}

/**
 * Whether the driver applies the group itself, or else why that is not known. It is asked at each publish,
 * since an upgrade of the driver may change the answer.
 */
export async function driverSetsGroup(config: ProxyConfig, publish: Call): Promise<boolean | string> {
  const call = { ...publish, method: nodeMethods.capabilities, request: Buffer.alloc(0) };
  const { status: outcome, response } = await askDriver(config.upstream, call);
  if (outcome.code === status.UNIMPLEMENTED) return false;
  if (!response) return status[outcome.code] ?? "UNKNOWN";
  return readCapabilities(response)?.includes(nodeCapabilities.mountGroup) ?? "a malformed answer";
}
