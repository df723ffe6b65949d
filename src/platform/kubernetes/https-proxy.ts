// HTTPS_PROXY and NO_PROXY as kubelet reads them. Node's libraries lack the address ranges that nodes rely on.
import { BlockList, isIP } from "node:net";

const alwaysDirect = ["localhost", "127.0.0.0/8", "::1"];

export const bareHost = (host: string): string => host.replace(/^\[(.*)\]$/, "$1");

function isInRange(address: string, range: string): boolean {
  const [network = "", bits] = range.split("/");
  const version = isIP(network);
  const width = version === 4 ? 32 : 128;
  const prefix = Number(bits || width);
  if (version !== isIP(address) || !Number.isInteger(prefix) || prefix < 0 || prefix > width) return false;
  const family = version === 4 ? "ipv4" : "ipv6";
  const list = new BlockList();
  list.addSubnet(network, prefix, family);
  return list.check(address, family);
}

function exempts(entry: string, server: URL): boolean {
  if (entry === "*") return true;
  const host = bareHost(server.hostname);
  const [, name = entry, port] = /^(\[.*\]|[^:]*):(\d+)$/.exec(entry) ?? [];
  if (port && port !== (server.port || "443")) return false;
  if (isIP(host)) return isInRange(host, bareHost(name));
  const domain = name.replace(/^\*\./, ".");
  return domain.startsWith(".") ? host.endsWith(domain) : host === domain || host.endsWith(`.${domain}`);
}

export function proxyFromEnvironment(server: URL, env: NodeJS.ProcessEnv): string | undefined {
  const proxy = env.HTTPS_PROXY || env.https_proxy;
  const listed = (env.NO_PROXY || env.no_proxy || "").toLowerCase().split(",");
  const direct = [...alwaysDirect, ...listed.flatMap((entry) => entry.trim() || [])];
  if (!proxy || direct.some((entry) => exempts(entry, server))) return undefined;
  return proxy.includes("://") ? proxy : `http://${proxy}`;
}
