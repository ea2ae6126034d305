//nolint:revive,staticcheck // The constants keep their C names.
package abi

// Devices and ports.
const (
	IBV_TRANSPORT_IB        = 0
	IBV_TRANSPORT_IWARP     = 1
	IBV_ATOMIC_NONE         = 0
	IBV_FORK_DISABLED       = 0
	IBV_PORT_ACTIVE         = 4
	IBV_LINK_LAYER_ETHERNET = 2
	IBV_MTU_256             = 1
	IBV_MTU_4096            = 5
)

// Access rights.
const (
	IBV_ACCESS_LOCAL_WRITE      = 1
	IBV_ACCESS_REMOTE_WRITE     = 2
	IBV_ACCESS_REMOTE_READ      = 4
	IBV_ACCESS_REMOTE_ATOMIC    = 8
	IBV_ACCESS_RELAXED_ORDERING = 1 << 20
)

// Asynchronous events.
const (
	IBV_EVENT_CQ_ERR              = 0
	IBV_EVENT_QP_FATAL            = 1
	IBV_EVENT_QP_REQ_ERR          = 2
	IBV_EVENT_QP_ACCESS_ERR       = 3
	IBV_EVENT_COMM_EST            = 4
	IBV_EVENT_DEVICE_FATAL        = 8
	IBV_EVENT_PORT_ACTIVE         = 9
	IBV_EVENT_PORT_ERR            = 10
	IBV_EVENT_SRQ_ERR             = 14
	IBV_EVENT_SRQ_LIMIT_REACHED   = 15
	IBV_EVENT_QP_LAST_WQE_REACHED = 16
)

// Requests.
const (
	IBV_WR_RDMA_WRITE           = 0
	IBV_WR_RDMA_WRITE_WITH_IMM  = 1
	IBV_WR_SEND                 = 2
	IBV_WR_RDMA_READ            = 4
	IBV_WR_ATOMIC_CMP_AND_SWP   = 5
	IBV_WR_ATOMIC_FETCH_AND_ADD = 6
	IBV_SEND_FENCE              = 1
	IBV_SEND_SIGNALED           = 2
	IBV_SEND_INLINE             = 8
)

// Completions.
const (
	IBV_WC_SEND               = 0
	IBV_WC_RDMA_WRITE         = 1
	IBV_WC_RDMA_READ          = 2
	IBV_WC_COMP_SWAP          = 3
	IBV_WC_FETCH_ADD          = 4
	IBV_WC_RECV               = 128
	IBV_WC_RECV_RDMA_WITH_IMM = 129
)

// Queue pair types and states.
const (
	IBV_QPT_RC    = 2
	IBV_QPS_RESET = 0
	IBV_QPS_INIT  = 1
	IBV_QPS_RTR   = 2
	IBV_QPS_RTS   = 3
	IBV_QPS_SQD   = 4
	IBV_QPS_ERR   = 6
)

// Attribute masks.
const (
	IBV_SRQ_LIMIT             = 1 << 1
	IBV_QP_STATE              = 1 << 0
	IBV_QP_ACCESS_FLAGS       = 1 << 3
	IBV_QP_PKEY_INDEX         = 1 << 4
	IBV_QP_PORT               = 1 << 5
	IBV_QP_AV                 = 1 << 7
	IBV_QP_PATH_MTU           = 1 << 8
	IBV_QP_TIMEOUT            = 1 << 9
	IBV_QP_RETRY_CNT          = 1 << 10
	IBV_QP_RNR_RETRY          = 1 << 11
	IBV_QP_RQ_PSN             = 1 << 12
	IBV_QP_MAX_QP_RD_ATOMIC   = 1 << 13
	IBV_QP_MIN_RNR_TIMER      = 1 << 15
	IBV_QP_SQ_PSN             = 1 << 16
	IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17
	IBV_QP_DEST_QPN           = 1 << 20
)

// Connection events.
const (
	RDMA_CM_EVENT_ADDR_RESOLVED    = 0
	RDMA_CM_EVENT_ROUTE_RESOLVED   = 2
	RDMA_CM_EVENT_ROUTE_ERROR      = 3
	RDMA_CM_EVENT_CONNECT_REQUEST  = 4
	RDMA_CM_EVENT_CONNECT_RESPONSE = 5
	RDMA_CM_EVENT_CONNECT_ERROR    = 6
	RDMA_CM_EVENT_UNREACHABLE      = 7
	RDMA_CM_EVENT_REJECTED         = 8
	RDMA_CM_EVENT_ESTABLISHED      = 9
	RDMA_CM_EVENT_DISCONNECTED     = 10
	RDMA_CM_EVENT_DEVICE_REMOVAL   = 11
	RDMA_CM_EVENT_ADDR_CHANGE      = 14
)

// The port space and options of an id.
const (
	RDMA_PS_TCP                = 0x106
	RDMA_OPTION_ID             = 0
	RDMA_OPTION_ID_TOS         = 0
	RDMA_OPTION_ID_AFONLY      = 2
	RDMA_OPTION_ID_ACK_TIMEOUT = 3
)

// Commands of the kernel's rdma_cm node.
const (
	RDMA_USER_CM_CMD_CREATE_ID = 0
	RDMA_USER_CM_CMD_QUERY     = 19
	RDMA_USER_CM_CMD_BIND      = 20
	RDMA_USER_CM_QUERY_ADDR    = 0
)
