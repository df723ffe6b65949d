// Stands in for the transport in src/adapters/csi/upstream.ts.
import { current } from "../edges/current.ts";
import { codes } from "../edges/driver.ts";

export * from "../../../src/adapters/csi/upstream.ts";

export async function askDriver(_socket: string, { method, request, signal }) {
  const { clock, driver, kernel } = current;
  const milliseconds = method.endsWith("Volume") ? kernel.setting.msForDriver : 2;
  const work = () => (signal.aborted ? { code: codes.cancelled } : driver.answer(method, request));
  const { code, response } = await clock.call(work, milliseconds);
  if (method.endsWith("Volume")) await clock.call(() => {}, milliseconds);
  return { status: { code, details: "" }, response };
}
