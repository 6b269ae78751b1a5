/* A fixture for tests that count, delay and break what lies under an endpoint: the two devices of
 * the mlx5 model, or the two tcp links that test/behaviour/rails/links makes. */
#pragma once

#include "../../model/mlx5_model.h"
#include "harness.h"

/* The model's names for WQEs and faults, as in rdma-core's mlx5dv.h. */
constexpr int WQE_WRITE = 0x08, WQE_COMPARE_SWAP = 0x11, WQE_FETCH_ADD = 0x12;
constexpr uint8_t NO_ANSWER = 0x15;

/* Segments with data that this process's tcp connections have sent. */
uint64_t tcp_segments();

class Links : public Unopened
{
protected:
    void SetUp() override;
    void TearDown() override;

    /* Like open(), with more settings on both sides. */
    void open_with(const Settings &settings);
    void open_forcing(const Protocol &protocol);
    /* The link, 0 or 1, of an endpoint's lane. Lane 0 is the ordered one. */
    static int link_of(ucp_ep_h ep, unsigned lane);
    /* Moves enough over both rails to be sure that they are connected. */
    void warm_up();

    /* Bytes that have crossed the link, in either direction. */
    uint64_t bytes_on(int link) const;
    /* The model's count, over both devices. */
    uint64_t count(mlx5_model_count which) const;
    uint64_t doorbells() const;

    /* The link drops everything, until it is mended or the test ends. */
    void cut(int link);
    /* The connections on the link end with an error, soon. */
    void reset(int link);
    void delay(int link);
    void mend();

    const mlx5_model *model = mlx5_model_find();

private:
    void set_link(const char *verb, int link) const;
    std::vector<std::function<void()>> repairs;
};
