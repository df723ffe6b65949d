// The name of this node's Node object, which is not always the host's.
import { X509Certificate } from "node:crypto";
import { hostname } from "node:os";
import type { Credential } from "./access.ts";
import { type ApiClient, requestLimitMs } from "./client.ts";
import { SharedCall } from "./shared-call.ts";
import { PodUnreadable } from "./unreadable.ts";

export type NodeName = (signal: AbortSignal) => Promise<string>;

/** kubelet's certificate names its node, and so does a pod's token since Kubernetes 1.30. */
function nameInCredential({ cert, token = "" }: Credential): string | undefined {
  try {
    if (cert) return /^CN=system:node:(.+)$/m.exec(new X509Certificate(cert).subject)?.[1];
    const claims = JSON.parse(Buffer.from(token.split(".")[1] ?? "", "base64url").toString());
    return claims["kubernetes.io"]?.node?.name;
  } catch {
    return undefined;
  }
}

/** A cloud's token is opaque, but any user may ask the API server who it is (since Kubernetes 1.28). */
async function nameOfUser(client: ApiClient, signal: AbortSignal): Promise<string | undefined> {
  const review = {
    path: "/apis/authentication.k8s.io/v1/selfsubjectreviews",
    what: "the user's name",
    body: { apiVersion: "authentication.k8s.io/v1", kind: "SelfSubjectReview" },
  };
  try {
    const { status } = await client.request<{ status?: { userInfo?: { username?: string } } }>(
      review,
      signal,
    );
    return /^system:node:(.+)$/.exec(status?.userInfo?.username ?? "")?.[1];
  } catch (error) {
    // The review is optional, so whatever the server has against it leaves the guess.
    if (error instanceof PodUnreadable && error.status !== undefined) return undefined;
    throw error;
  }
}

export function findNodeName(given: string | undefined, client: ApiClient): NodeName {
  let known = given;
  const lookUp = new SharedCall(async (signal) => {
    known = nameInCredential(await client.credential(signal)) ?? (await nameOfUser(client, signal));
    // The host name is a guess, and is not kept: a node that is joining still has its bootstrap credentials.
    return known ?? hostname().toLowerCase();
  }, requestLimitMs);
  return async (signal) => known ?? lookUp.join(signal);
}
