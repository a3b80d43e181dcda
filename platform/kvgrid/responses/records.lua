-- The methods of `Records`, as Redis runs them. records.py describes them, and docs/architecture.md lists the keys.

local prefix = KEYS[1]
local method = ARGV[1]
local max_drops = tonumber(ARGV[2])
local overhead_bytes = tonumber(ARGV[3])
local now_ms = tonumber(ARGV[4])
local lifetime_ms = tonumber(ARGV[5])
local budget_bytes = tonumber(ARGV[6])
local FIRST_ARGUMENT = 7

local PURGE_MEMORY_MS = 24 * 3600 * 1000 -- longer than any request
local sizes = prefix .. ':sizes'
local oldest = prefix .. ':oldest'
-- This member of `sizes` has the negated sum of the others. It is no key of its own, so that Redis cannot evict it alone.
local TOTAL = 'total'

-- Before version 7.2, Redis does not say which command an ACL has refused.
local function call(command, ...)
  local reply = redis.pcall(command, ...)
  if type(reply) == 'table' and reply.err then
    error(command .. ' failed: ' .. reply.err, 0)
  end
  return reply
end

local function key(tenant, kind)
  return prefix .. ':' .. tenant .. ':' .. kind
end

local function size_of(member)
  return tonumber(call('ZSCORE', sizes, member) or 0)
end

local function is_over_budget()
  return -size_of(TOTAL) > budget_bytes
end

-- A full Redis refuses a script whose first write may take memory. So this function and `drop` begin with a removal.
local function forget(tenant)
  call('UNLINK', key(tenant, 'records'), key(tenant, 'created'))
  call('ZADD', sizes, 'XX', 'INCR', size_of(tenant), TOTAL)
  call('ZREM', sizes, tenant)
  call('ZREM', oldest, tenant)
end

local function resize(tenant, change)
  local first = call('ZRANGE', key(tenant, 'created'), 0, 0, 'WITHSCORES')
  if not first[1] then
    return forget(tenant)
  end
  call('ZINCRBY', sizes, change, tenant)
  call('ZINCRBY', sizes, -change, TOTAL)
  call('ZADD', oldest, first[2], tenant)
end

-- Redis may have let some of a tenant's keys expire, or have evicted them. The others are then of no use.
local function is_whole(tenant)
  local has_keys = call('EXISTS', key(tenant, 'records'), key(tenant, 'created')) == 2
  return has_keys and size_of(tenant) > 0
end

local function is_live(tenant, name)
  local created_ms = call('ZSCORE', key(tenant, 'created'), name)
  return created_ms and tonumber(created_ms) + lifetime_ms > now_ms and is_whole(tenant)
end

local function drop(tenant, name)
  local records = key(tenant, 'records')
  local freed = call('HSTRLEN', records, 'response:' .. name)
  call('HDEL', records, 'response:' .. name)
  call('ZREM', key(tenant, 'created'), name)
  while name and call('HINCRBY', records, 'refs:' .. name, -1) <= 0 do
    local parent = call('HGET', records, 'parent:' .. name)
    freed = freed + call('HSTRLEN', records, 'turn:' .. name) + overhead_bytes
    call('HDEL', records, 'turn:' .. name, 'parent:' .. name, 'refs:' .. name)
    name = parent
  end
  resize(tenant, -freed)
end

local function drop_oldest(tenant)
  if not is_whole(tenant) then
    return forget(tenant)
  end
  drop(tenant, call('ZRANGE', key(tenant, 'created'), 0, 0)[1])
end

local methods = {}

function methods.trim()
  for _ = 1, max_drops do
    local expired = call('ZRANGEBYSCORE', oldest, '-inf', now_ms - lifetime_ms, 'LIMIT', 0, 1)[1]
    if expired then
      drop_oldest(expired)
    elseif is_over_budget() then
      drop_oldest(call('ZRANGE', sizes, -1, -1)[1])
    else
      return 0
    end
  end
  return 1
end

function methods.put(tenant, began_ms, name, parent, turn, response)
  local records = key(tenant, 'records')
  local size = #turn + #response + overhead_bytes
  if tonumber(began_ms) < tonumber(call('GET', key(tenant, 'purged')) or 0) then
    return 'purged'
  end
  if size > budget_bytes then
    return 'no_room'
  end
  call('ZINCRBY', sizes, 0, TOTAL) -- a full Redis refuses this first write, and would let later ones through
  if not is_whole(tenant) then
    forget(tenant)
  end
  if call('HEXISTS', records, 'turn:' .. name) == 1 then
    return 'stored'
  end
  if parent ~= '' then
    if call('HEXISTS', records, 'turn:' .. parent) == 0 then
      return 'no_parent'
    end
    call('HINCRBY', records, 'refs:' .. parent, 1)
    call('HSET', records, 'parent:' .. name, parent)
  end
  call('HSET', records, 'turn:' .. name, turn, 'response:' .. name, response, 'refs:' .. name, 1)
  call('ZADD', key(tenant, 'created'), now_ms, name)
  resize(tenant, size)

  methods.trim()
  if is_over_budget() and is_live(tenant, name) then
    drop(tenant, name)
  end
  for _, touched in ipairs({ records, key(tenant, 'created'), sizes, oldest }) do
    call('PEXPIRE', touched, lifetime_ms) -- for when no gateway is left to trim
  end
  return is_live(tenant, name) and 'stored' or 'no_room'
end

function methods.response(tenant, name)
  return is_live(tenant, name) and call('HGET', key(tenant, 'records'), 'response:' .. name)
end

function methods.turns(tenant, name)
  local records = key(tenant, 'records')
  local turns = {}
  local seen = {} -- damaged links must not keep Redis in a loop
  name = is_live(tenant, name) and name
  while name and not seen[name] do
    seen[name] = true
    local fields = call('HMGET', records, 'turn:' .. name, 'parent:' .. name)
    turns[#turns + 1] = fields[1] or ''
    name = fields[2]
  end
  return turns
end

function methods.delete(tenant, name)
  if not is_live(tenant, name) then
    return 0
  end
  drop(tenant, name)
  return 1
end

function methods.purge(tenant)
  forget(tenant)
  call('SET', key(tenant, 'purged'), now_ms, 'PX', PURGE_MEMORY_MS)
end

-- Each removal is a tenant, a response's name or '' for a purge, and its time.
-- A purge that was lost also takes the tenant's later responses, which may quote the purged ones.
function methods.remove_again(...)
  local removals = { ... }
  for first = 1, #removals, 3 do
    local tenant, name, removed_ms = removals[first], removals[first + 1], tonumber(removals[first + 2])
    if name ~= '' then
      local created_ms = call('ZSCORE', key(tenant, 'created'), name)
      if created_ms and tonumber(created_ms) <= removed_ms and is_whole(tenant) then
        drop(tenant, name)
      end
    elseif tonumber(call('GET', key(tenant, 'purged')) or 0) < removed_ms then
      local created_ms = call('ZRANGE', key(tenant, 'created'), 0, 0, 'WITHSCORES')[2]
      if not created_ms or tonumber(created_ms) <= removed_ms then
        forget(tenant)
      end
      call('SET', key(tenant, 'purged'), removals[first + 2], 'PX', PURGE_MEMORY_MS)
    end
  end
end

if method ~= 'put' then
  call('UNLINK', prefix) -- there is no such key, but a demoted primary refuses this, and would give stale answers
end
return methods[method](unpack(ARGV, FIRST_ARGUMENT))
