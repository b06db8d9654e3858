-- wrk's part: post one body, and count the answers that differ in status or size from a right one.
wrong = 0
local size, worker

function setup(thread)
  worker = thread
end

function init(args)
  wrk.method = "POST"
  wrk.body = assert(io.open(args[1], "rb")):read("*a")
  size = tonumber(args[2])
end

function response(status, headers, body)
  if status ~= 200 or #body ~= size then wrong = wrong + 1 end
end

function done(summary)
  local errors = summary.errors
  local failed = worker:get("wrong") + errors.connect + errors.read + errors.write
  print(string.format("%d %d %d", summary.requests, summary.duration, failed))
end
